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
