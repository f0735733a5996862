// node run_transformers.js FOLDER IDS_AS_JSON COUNT: prints the ids, and the COUNT likeliest after them, as JSON.
const { AutoModelForCausalLM, Tensor, env } = require("@huggingface/transformers");

const [folder, ids, count] = process.argv.slice(2);
const rows = JSON.parse(ids);
const tensor = (values) => new Tensor("int64", BigInt64Array.from(values, BigInt), [rows.length, rows[0].length]);

env.allowRemoteModels = false;
AutoModelForCausalLM.from_pretrained(folder, { dtype: "fp32" }).then(async (model) => {
  const output = await model.generate({
    input_ids: tensor(rows.flat()),
    attention_mask: tensor(rows.flat().map(() => 1)),
    max_new_tokens: Number(count),
    do_sample: false,
  });
  console.log(JSON.stringify(output.tolist().map((row) => row.map(Number))));
});
