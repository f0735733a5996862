// node run_tfjs.js FOLDER IDS_AS_JSON: prints the logits of a graph model as JSON.
const fs = require("fs");
const path = require("path");
const tf = require("@tensorflow/tfjs");

const [folder, ids] = process.argv.slice(2);
// Stands in for a web server, so that stock loading code parses the manifest and joins the shards.
const fetchFunc = async (url) => new Response(fs.readFileSync(path.join(folder, path.basename(url))));

tf.loadGraphModel("http://localhost/model.json", { fetchFunc }).then((model) => {
  const logits = model.predict(tf.tensor(JSON.parse(ids), undefined, "int32"));
  console.log(JSON.stringify(logits.arraySync()));
});
