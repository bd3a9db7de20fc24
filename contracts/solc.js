#!/usr/bin/env node
// Makes npm's solc answer like the native compiler, for py-solc-x and forge.
const fs = require("fs");
const path = require("path");
const solc = require("solc");

function readImport(name) {
  const file = [name, path.join("node_modules", name)]
    .map((candidate) => path.resolve(__dirname, candidate))
    .find(fs.existsSync);
  return file ? { contents: fs.readFileSync(file, "utf8") } : { error: `${name} not found` };
}

if (process.argv.includes("--version")) {
  console.log(`solc, the solidity compiler commandline interface\nVersion: ${solc.version()}`);
} else if (process.argv.includes("--standard-json")) {
  console.log(solc.compile(fs.readFileSync(0, "utf8"), { import: readImport }));
} else {
  console.error("only --version and --standard-json are supported");
  process.exitCode = 2;
}
