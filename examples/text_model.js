// Text in and text out in bare ONNX Runtime, for a file exported with --with-tokenizer.
//
// node text_model.js FILE TEXT

import { InferenceSession, Tensor } from "onnxruntime-node";

const [file, text] = process.argv.slice(2);
const session = await InferenceSession.create(file);
const bytes = new TextEncoder().encode(text);
const { output } = await session.run({
  text: new Tensor("uint8", bytes, [1, bytes.length]),
  // Only a file exported with --required-inputs has the rest. An empty value means the default.
  num_beams: new Tensor("int64", [4n], [1]),
  max_new_tokens: new Tensor("int64", [], [0]),
  tgt_lang: new Tensor("uint8", [], [0]),
});
console.log(new TextDecoder().decode(output.data));
