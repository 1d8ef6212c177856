// Beam search in bare ONNX Runtime, for a folder exported with --single-file --required-inputs.
//
// node single_file.js FOLDER TEXT

import { readFileSync } from "node:fs";
import { join } from "node:path";
import { Tokenizer } from "@huggingface/tokenizers";
import { InferenceSession, Tensor } from "onnxruntime-node";

const [folder, text] = process.argv.slice(2);
const readJson = (name) => JSON.parse(readFileSync(join(folder, name), "utf8"));
const int64 = (values, shape) => new Tensor("int64", values.map(BigInt), shape);

const session = await InferenceSession.create(join(folder, "model.onnx"));
if (!session.inputNames.includes("num_beams")) {
  console.error("JavaScript cannot set optional inputs. Export the model again with --required-inputs.");
  process.exit(1);
}

const tokenizer = new Tokenizer(readJson("tokenizer.json"), readJson("tokenizer_config.json"));
const { ids, attention_mask } = tokenizer.encode(text);
const { sequences } = await session.run({
  input_ids: int64(ids, [1, ids.length]),
  attention_mask: int64(attention_mask, [1, ids.length]),
  num_beams: int64([4], [1]),
  // An empty value means the default.
  max_new_tokens: int64([], [0]),
  decoder_input_ids: int64([], [1, 0]),
  decoder_attention_mask: int64([], [1, 0]),
});
console.log(tokenizer.decode(Array.from(sequences.data, Number), { skip_special_tokens: true }));
