// What the tests ask of a library. The same code runs in Node and in a page.

const numbers = (tensor) => tensor.tolist().map((row) => row.map(Number));

/** Load a folder as a pipeline, then give each call's input ids, output ids and text. */
export async function generate({ pipeline }, { folder, task, load, calls }) {
  const pipe = await pipeline(task, folder, load);
  try {
    let seen;
    const modelGenerate = pipe.model.generate.bind(pipe.model);
    pipe.model.generate = async (inputs) => {
      const output = await modelGenerate(inputs);
      seen = { sources: numbers(inputs.input_ids), ids: numbers(output) };
      return output;
    };
    const results = [];
    for (const { texts, options } of calls) {
      const outputs = await pipe(texts, options);
      results.push({ ...seen, texts: outputs.map((output) => Object.values(output)[0]) });
    }
    return results;
  } finally {
    await pipe.dispose();
  }
}

/** Load a folder as a zero-shot pipeline, and give its result for one text. */
export async function classify({ pipeline }, { folder, load, text, labels }) {
  const pipe = await pipeline("zero-shot-classification", folder, load);
  return pipe(text, labels).finally(() => pipe.dispose());
}

/** Run model.onnx in bare ONNX Runtime. Each feed maps names to nested lists of integers. */
export async function runGraph({ InferenceSession, Tensor }, { folder, file, feeds }) {
  const session = await InferenceSession.create(`${folder}/${file}`, { intraOpNumThreads: 1 });
  const tensor = (list) =>
    new Tensor("int64", list.flat().map(BigInt), Array.isArray(list[0]) ? [list.length, list[0].length] : [list.length]);
  try {
    const results = [];
    for (const feed of feeds) {
      const inputs = Object.fromEntries(Object.entries(feed).map(([name, list]) => [name, tensor(list)]));
      const { sequences } = await session.run(inputs, ["sequences"]);
      const [rows, length] = sequences.dims;
      const flat = Array.from(sequences.data, Number);
      results.push(Array.from({ length: rows }, (_, row) => flat.slice(row * length, (row + 1) * length)));
    }
    return results;
  } finally {
    await session.release();
  }
}

/** Run text_model.onnx on each batch of texts, and give its `input_ids` and its output as text. */
export async function runText({ InferenceSession, Tensor }, { folder, batches, numbers }) {
  const session = await InferenceSession.create(`${folder}/text_model.onnx`, { intraOpNumThreads: 1 });
  const rows = ({ data, dims }) => Array.from({ length: dims[0] }, (_, row) => data.slice(row * dims[1], (row + 1) * dims[1]));
  const decoder = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });
  try {
    const results = [];
    for (const texts of batches) {
      const encoded = texts.map((text) => new TextEncoder().encode(text));
      const width = Math.max(...encoded.map((bytes) => bytes.length));
      const feed = { text: new Tensor("uint8", new Uint8Array(texts.length * width), [texts.length, width]) };
      encoded.forEach((bytes, row) => feed.text.data.set(bytes, row * width));
      for (const [name, value] of Object.entries(numbers)) feed[name] = new Tensor("int64", [BigInt(value)], [1]);
      if (session.inputNames.includes("tgt_lang")) feed.tgt_lang = new Tensor("uint8", [], [0]);
      const { input_ids, output } = await session.run(feed);
      results.push({
        sources: rows(input_ids).map((row) => Array.from(row, Number)),
        texts: rows(output).map((bytes) => decoder.decode(bytes).replace(/\0+$/, "")),
      });
    }
    return results;
  } finally {
    await session.release();
  }
}

/** For benchmarks/browser.py. The first text also runs beforehand, while the browser still compiles. */
async function timed(texts, answer) {
  await answer(texts[0]);
  const [started, answers] = [performance.now(), []];
  for (const text of texts) answers.push(await answer(text));
  const [seconds, tokens] = [(performance.now() - started) / 1000, answers.reduce((sum, each) => sum + each.tokens, 0)];
  return { seconds, tokens, texts: answers.map((each) => each.text) };
}

export async function timeTextModel({ InferenceSession, Tensor }, { folder, texts }) {
  const session = await InferenceSession.create(`${folder}/text_model.onnx`);
  return timed(texts, async (text) => {
    const bytes = new TextEncoder().encode(text);
    const { output, sequences } = await session.run({ text: new Tensor("uint8", bytes, [1, bytes.length]) });
    return { text: new TextDecoder().decode(output.data), tokens: sequences.dims[1] - 1 };
  }).finally(() => session.release());
}

export async function timePipeline({ pipeline }, { folder, texts, limit }) {
  const pipe = await pipeline("text2text-generation", folder, { dtype: "q8" });
  return timed(texts, async (text) => {
    const ids = await pipe.model.generate({ ...pipe.tokenizer(text), max_new_tokens: limit });
    return { text: pipe.tokenizer.batch_decode(ids, { skip_special_tokens: true })[0], tokens: ids.dims[1] - 1 };
  }).finally(() => pipe.dispose());
}
