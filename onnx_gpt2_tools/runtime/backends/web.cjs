// Runs models in onnxruntime-web for web.py. Each way, a line of JSON is followed by the bytes of the tensors it lists.
const fs = require("node:fs");
const path = require("node:path");

const ARRAYS = {
  bool: Uint8Array, float16: globalThis.Float16Array ?? Uint16Array, float32: Float32Array, float64: Float64Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
};
const NEWLINE = 10;
let ort;
let session;

console.log = console.info = console.error; // standard output carries the replies

function read(count) {
  const bytes = new Uint8Array(count);
  for (let done = 0; done < count; ) {
    const got = fs.readSync(0, bytes, done, count - done);
    if (got === 0) process.exit(0); // the parent is gone
    done += got;
  }
  return bytes;
}

function readRequest() {
  const line = [];
  for (let byte = read(1)[0]; byte !== NEWLINE; byte = read(1)[0]) line.push(byte);
  const request = JSON.parse(Buffer.from(line).toString());
  for (const tensor of request.tensors ?? []) tensor.data = tensor.strings ?? read(tensor.bytes);
  return request;
}

function write(bytes) {
  for (let done = 0; done < bytes.length; ) done += fs.writeSync(1, bytes, done);
}

const handlers = {
  start() {
    // The user's project comes first, then the Python environment's prefix, then NODE_PATH.
    ort = require(require.resolve("onnxruntime-web", { paths: [process.cwd(), process.argv[2]] }));
    ort.env.logLevel = "fatal";
    ort.env.wasm.numThreads = 1; // as on a page that is not cross-origin isolated
    return [{ version: ort.env.versions.web }];
  },

  async load(request) {
    await session?.release();
    session = undefined;
    const beside = (name) => path.join(path.dirname(request.path), name);
    const externalData = request.dataFiles.map((name) => ({ path: name, data: fs.readFileSync(beside(name)) }));
    const options = { executionProviders: ["wasm"], logSeverityLevel: 4, externalData };
    session = await ort.InferenceSession.create(fs.readFileSync(request.path), options);
    return [{}];
  },

  async run(request) {
    const feed = {};
    for (const { name, type, dims, data } of request.tensors) {
      feed[name] = new ort.Tensor(type, type === "string" ? data : new ARRAYS[type](data.buffer), dims);
    }
    const tensors = [];
    const payloads = [];
    for (const [name, { type, dims, data }] of Object.entries(await session.run(feed))) {
      if (type === "string") {
        tensors.push({ name, dims, strings: data });
      } else if (type in ARRAYS) {
        tensors.push({ name, dims, type, bytes: data.byteLength });
        payloads.push(new Uint8Array(data.buffer, data.byteOffset, data.byteLength));
      } else {
        throw new Error(`its output ${name} is ${type}, which cannot be read back`);
      }
    }
    return [{ tensors }, ...payloads];
  },
};

async function serve() {
  for (;;) {
    const request = readRequest();
    let reply;
    let payloads = [];
    try {
      [reply, ...payloads] = await handlers[request.do](request);
    } catch (error) {
      reply = { error: String(error?.message ?? error).split("\nRequire stack")[0] };
    }
    write(Buffer.from(JSON.stringify(reply) + "\n"));
    payloads.forEach(write);
  }
}

serve();
