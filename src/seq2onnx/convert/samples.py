"""Holds short built-in input texts with plausible outputs, for calibrating and for checking exports."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from seq2onnx.formats.manifest import Shapes
from seq2onnx.options import GenerationOptions
from seq2onnx.tokenizer import Tokenizer

Pairs = Sequence[tuple[str, str]]

CALIBRATION: Pairs = (
    (
        "translate English to German: The ferry to the island was cancelled on Friday due to strong winds.",
        "Die Fähre zur Insel wurde am Freitag wegen starken Windes abgesagt.",
    ),
    (
        'translate English to French: "We never expected 4,500 visitors," said museum chief Maria Okafor.',
        "« Nous n'attendions pas 4 500 visiteurs », a déclaré Maria Okafor, qui dirige le musée.",
    ),
    (
        "translate English to Romanian: Please keep your receipt in case you want to return the shoes.",
        "Vă rugăm să păstrați bonul în cazul în care doriți să returnați pantofii.",
    ),
    (
        "If the pump (model XR-200) doesn't start, check the fuse, wait 30 seconds and try again!",
        "Wenn die Pumpe (Modell XR-200) nicht startet, prüfen Sie die Sicherung, warten Sie 30 Sekunden "
        "und versuchen Sie es erneut!",
    ),
    (
        "summarize: The town council voted 7-2 last night to rebuild the old stone bridge, which has been "
        "closed since the floods of March 2019. Work should begin in spring and cost about $3.8 million. "
        "Shop owners on the east bank say that their sales have fallen by half, while opponents argue that "
        "a new road would be cheaper. The mayor promised that taxes will not rise.",
        "The council voted to rebuild the stone bridge, closed since 2019. Work will cost $3.8 million.",
    ),
    (
        "Answer the question and explain why. Tom has 12 apples and gives away 5. How many are left?",
        "He starts with 12 and gives away 5, so 12 - 5 = 7. The answer is 7.",
    ),
    ("Is this review positive or negative? The soup was cold and nobody apologised.", "negative"),
    (
        "Fix the grammar: she dont has no time for reading this days",
        "She has no time for reading these days.",
    ),
    (
        "Write SQL: list the names of customers older than 40",
        "SELECT name FROM customers WHERE age > 40 ORDER BY name;",
    ),
    (
        "Die Forscherinnen fanden heraus, dass Bienen sich Gesichter merken können.",
        "The researchers found that bees can remember faces.",
    ),
    (
        "¿A qué hora sale el último tren hacia Sevilla? Necesito llegar antes de medianoche.",
        "A che ora parte l'ultimo treno per Siviglia? Devo arrivare prima di mezzanotte.",
    ),
    (
        "Завтра утром в городе ожидается сильный снегопад.",
        "Heavy snow is expected in the city tomorrow morning.",
    ),
    ("The library opens at nine and closes at six.", "図書館は九時に開いて、六時に閉まります。"),
    ("这家工厂去年生产了三万辆自行车。", "В прошлом году этот завод выпустил тридцать тысяч велосипедов."),
    ("يعمل أخي طبيبا في مستشفى صغير قرب البحر.", "मेरा भाई समुद्र के पास एक छोटे अस्पताल में डॉक्टर है।"),
    ("오늘 저녁에 친구들과 영화를 볼 거예요.", "سأشاهد فيلما مع أصدقائي هذا المساء."),
)

# Kept apart from the calibration text, so that the figures an export reports are not flattered.
CHECK: Pairs = (
    (
        "translate English to German: Our neighbours have planted three cherry trees behind their house.",
        "Unsere Nachbarn haben drei Kirschbäume hinter ihrem Haus gepflanzt.",
    ),
    (
        "summarize: A lighthouse keeper's diary, lost for ninety years, turned up at a flea market in Cork. "
        "Historians hope that it will explain why the lamp went dark on the night of a famous shipwreck.",
        "A lost diary found in Cork may explain why a lighthouse went dark on the night of a shipwreck.",
    ),
    ("translate English to French: Where is the station?", "Où est la gare, s'il vous plaît ?"),
)


def encode_pairs(
    tokenizer: Tokenizer, defaults: GenerationOptions, pairs: Pairs, shapes: Shapes, limit: int
) -> tuple[list[list[int]], list[list[int]]]:
    """Tokenize pairs of input and output text into encoder and decoder input ids, up to `limit` each."""
    limit = min(limit, shapes.source_length or limit, shapes.target_length or limit)

    def usable(ids: list[int], vocabulary: int) -> list[int]:
        # A tokenizer may have more tokens than the model has rows.
        return [token for token in ids if token < vocabulary][:limit] or [0]

    # Without its usual first tokens a decoder is erratic, and rounding changes its output far more.
    options = tokenizer.apply_target_language(replace(defaults, tgt_lang=None))
    if tokenizer.languages.lacks_target(options):
        first = tokenizer.languages.targets()[0]
        options = tokenizer.apply_target_language(replace(defaults, tgt_lang=first))
    sources = tokenizer.encode_samples([source for source, _ in pairs])
    labels = tokenizer.encode_targets([answer for _, answer in pairs], options.tgt_lang)
    start = options.decoder_start_token_id or 0
    decoder_ids = [usable([start, *ids[:-1]], shapes.target_vocabulary) for ids in labels]
    return [usable(ids, shapes.source_vocabulary) for ids in sources], decoder_ids


def encode_for_classifier(tokenizer: Tokenizer, pairs: Pairs, shapes: Shapes, limit: int) -> list[list[int]]:
    """Tokenize the first text of each pair alone, and with a second that differs, up to `limit` tokens."""
    rows = []
    for first, second in pairs:
        (ids,) = tokenizer.encode_samples([first])
        rows += [ids, tokenizer.join_pair(ids, tokenizer.split(second, target=False))][
            : 1 + (second != first)
        ]
    known = ([token for token in ids if token < shapes.source_vocabulary] for ids in rows)
    return [tokenizer.truncate(ids, min(limit, shapes.source_length or limit)) for ids in known]
