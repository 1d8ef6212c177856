"""Sets how far each precision's logits may differ from the checkpoint's, and describes the measured error."""

from __future__ import annotations

from collections.abc import Mapping

# In fp32, the most that a log-probability may differ: an absolute error above -1, and a relative one below.
FP32_TOLERANCE = 1e-3
# Otherwise, the mean KL divergence from the checkpoint above which an export warns, and above which it fails.
KL_LIMITS = {"fp16": (0.002, 0.02), "int8": (0.02, 0.1), "int4": (0.15, 1.5)}
# The mean KL divergence allowed between two runs of one of our engines. The weights are the same, so only
# the rounding of activations differs, and int4 rounds those to 8 bits.
OWN_KL_LIMITS = {"fp16": 0.002, "int8": 0.02, "int4": 0.02}
# The margin, in log-probability, within which a precision's rounding can swap two tokens.
NEAR_TIES = {"fp32": 2 * FP32_TOLERANCE, "fp16": 0.05, "int8": 0.5, "int4": 2.0}
# The most that `replay_error` may be within one precision: for any output of the single file, and on average
# for a search. Integer matmuls round their inputs, which magnifies last-digit differences between two runs.
SINGLE_FILE_TOLERANCES = {"fp32": FP32_TOLERANCE, "fp16": 1e-3, "int8": 0.15, "int4": 0.15}
SEARCH_TOLERANCES = {"fp32": FP32_TOLERANCE, "fp16": 0.02, "int8": 0.1, "int4": 0.1}
# The share of best tokens that a shortlist may miss before an export warns.
MISS_RATE_LIMIT = 0.005


def is_poor(precision: str, figures: Mapping[str, float]) -> bool:
    """Say whether a lossy precision's KL divergence from the checkpoint is high enough for a warning."""
    return precision != "fp32" and figures["kl"] > KL_LIMITS[precision][0]


def verdict(precision: str, figures: Mapping[str, float] | None) -> str:
    """Say in words how closely an export matched its checkpoint. `figures` is None if it was not checked."""
    if not figures:
        return "not checked"
    same = f"the same best token at {figures['top1_agreement']:.0%} of positions"
    if precision == "fp32":
        return f"matches the checkpoint: every log-probability within the limit of {FP32_TOLERANCE:g}, {same}"
    close, limit = KL_LIMITS[precision]
    words = "follows the checkpoint poorly" if is_poor(precision, figures) else "close to the checkpoint"
    if "shortlist_miss_rate" in figures:
        same += f". The shortlist misses {figures['shortlist_miss_rate']:.1%} of the best tokens"
    return f"{words}: KL divergence {figures['kl']:.2g} (close up to {close:g}, limit {limit:g}), {same}"
