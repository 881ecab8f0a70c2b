// Imports a trace into Perfetto's own engine, the WebAssembly that its UI runs, and prints the rows of each query.
// Usage: node perfetto_sql.js UI_FOLDER TRACE QUERY...   Each query selects one column of text.
'use strict';
const fs = require('fs');
const path = require('path');
const vm = require('vm');

const [folder, trace, ...queries] = process.argv.slice(2);

function varint(number) {
  const bytes = [];
  for (; number > 127; number >>>= 7) bytes.push((number & 127) | 128);
  return Buffer.from([...bytes, number]);
}
const numberField = (id, number) => Buffer.concat([varint(id * 8), varint(number)]);
const bytesField = (id, bytes) => Buffer.concat([varint(id * 8 + 2), varint(bytes.length), bytes]);

// The length-delimited fields of a message that have this number.
function fields(message, wanted) {
  let at = 0;
  const read = () => {
    let number = 0;
    for (let scale = 1, more = true; more; scale *= 128) {
      number += (message[at] & 127) * scale;
      more = message[at++] > 127;
    }
    return number;
  };
  const found = [];
  while (at < message.length) {
    const key = read();
    const size = key % 8 === 1 ? 8 : key % 8 === 5 ? 4 : read();
    if (key % 8 === 0) continue;
    if (key >> 3 === wanted) found.push(message.subarray(at, at + size));
    at += size;
  }
  return found;
}

// The bundle expects a browser's worker, and loads its WebAssembly by request.
async function loadEngine() {
  class FileRequest {
    open(method, url) {
      this.file = path.join(folder, path.basename(url));
    }
    send() {
      this.response = new Uint8Array(fs.readFileSync(this.file)).buffer;
      this.status = 200;
      if (this.onload) this.onload();
    }
  }
  Object.assign(globalThis, {
    self: globalThis,
    importScripts() {},
    WorkerGlobalScope: class {},
    XMLHttpRequest: FileRequest,
    location: {href: 'file:///engine_bundle.js'},
  });
  const source = fs.readFileSync(path.join(folder, 'engine_bundle.js'), 'utf8');
  vm.runInThisContext(`(function(process, fetch) {${source}\n})`)();
  await new Promise(setImmediate);
}

async function main() {
  await loadEngine();
  let replies = [];
  const port = {postMessage: (bytes) => replies.push(Buffer.from(bytes))};
  self.onmessage({data: port});

  let sequence = 0;
  const call = (method, argument = Buffer.alloc(0)) => {
    replies = [];
    const request = Buffer.concat([numberField(1, sequence++), numberField(2, method), argument]);
    port.onmessage({data: new Uint8Array(bytesField(1, request))});
    return fields(Buffer.concat(replies), 1);
  };
  const check = (results, errorField) => {
    const errors = results.flatMap((result) => fields(result, errorField)).join('');
    if (errors) throw new Error(errors);
    return results;
  };
  const [APPEND, FINALISE, QUERY] = [1, 2, 3];
  check(call(APPEND, bytesField(101, fs.readFileSync(trace))).flatMap((reply) => fields(reply, 201)), 2);
  call(FINALISE);
  const rows = queries.map((sql) => {
    const results =
        call(QUERY, bytesField(103, bytesField(1, Buffer.from(sql)))).flatMap((reply) => fields(reply, 203));
    const cells = check(results, 2).flatMap((result) => fields(result, 3)).flatMap((batch) => fields(batch, 5));
    return cells.flatMap((text) => text.toString().split('\0').slice(0, -1));
  });
  console.log(JSON.stringify(rows));
}

main();
