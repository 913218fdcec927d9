// Draws the data that placement.h describes. Names reach the page only as text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const { tp, pp, ep, sharding } = data.topology;
const noun = data.are_ranks ? "rank" : "file";
const MOST_LISTED = 3000;
const ROOMY = 64; // with no more holders, each has room for its name and size

const state = { tensor: null, parts: [], holder: null, buttons: [] };

function add(parent, tag, text = "") {
  const child = parent.appendChild(document.createElement(tag));
  child.textContent = text;
  return child;
}

const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);
const counted = (count, word) => `${count.toLocaleString("en")} ${word}${count === 1 ? "" : "s"}`;

function bytesLabel(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 5);
  const value = power ? (bytes / 1024 ** power).toFixed(1) : Math.round(bytes);
  return `${value} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

function nameOf(holder) {
  if (!data.are_ranks) return data.holders[holder].files[0];
  const cell = Math.floor(holder / sharding);
  const axes = [
    ["tp", Math.floor(cell / ep / pp), tp],
    ["pp", Math.floor(cell / ep) % pp, pp],
    ["ep", cell % ep, ep],
    ["shard", holder % sharding, sharding],
  ].filter(([, , degree]) => degree > 1);
  return axes.map(([axis, position]) => `${axis} ${position}`).join(", ") || "rank 0";
}

// The golden angle keeps neighbours apart.
const colourOf = (holder) => `hsl(${(210 + holder * 137.508) % 360} 58% ${62 + (holder % 3) * 6}%)`;

function contextOf(canvas, width, height) {
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  return context;
}

// ---- Ranks. ----

const measures = [["stored in its files", (h) => sum(h.stored)]];
if (data.are_ranks) measures.push(["of weights and optimizer state in the job", (h) => h.in_job]);
data.slot_names.forEach((name, slot) => {
  if (data.holders.some((h) => h.stored[slot]))
    measures.push([`stored of ${name}`, (h) => h.stored[slot]]);
});

function describeHolder(holder) {
  const { stored, files } = data.holders[holder];
  const slots = data.slot_names.map((name, slot) => `${name} ${bytesLabel(stored[slot])}`);
  byId("holder-detail").textContent =
    `${nameOf(holder)}: ${slots.filter((_, slot) => stored[slot]).join(", ") || "nothing"}\n` +
    files.join(", ");
}

function addButtons(row, first, count) {
  const box = add(add(row, "td"), "div");
  for (let holder = first; holder < first + count; holder++) {
    const button = (state.buttons[holder] = add(box, "button"));
    button.onmouseenter = button.onfocus = () => describeHolder(holder);
    button.onclick = () => {
      state.holder = state.holder === holder ? null : holder;
      state.buttons.forEach((b, other) => b.classList.toggle("chosen", other === state.holder));
      drawPicture();
    };
  }
}

function buildGrid() {
  const grid = byId("grid");
  grid.classList.toggle("roomy", data.holders.length <= ROOMY);
  if (!data.are_ranks) return addButtons(add(grid, "tr"), 0, data.holders.length);
  const head = add(grid, "tr");
  add(head, "th");
  for (let t = 0; t < tp; t++) add(head, "th", tp > 1 ? `tp ${t}` : "");
  for (let line = 0; line < pp * ep; line++) {
    const row = add(grid, "tr");
    const axes = [pp > 1 && `pp ${Math.floor(line / ep)}`, ep > 1 && `ep ${line % ep}`];
    add(row, "th", axes.filter(Boolean).join(", "));
    for (let t = 0; t < tp; t++) addButtons(row, (t * pp * ep + line) * sharding, sharding);
  }
}

function drawBars(bytes, most, mean) {
  const { clientWidth: width, clientHeight: height } = byId("bars");
  const context = contextOf(byId("bars"), width, height);
  const pitch = Math.min(width / bytes.length, 48);
  const top = (value) => height - ((height - 2) * value) / (most || 1);
  context.fillStyle = "hsl(212 60% 58%)";
  bytes.forEach((value, i) => {
    const left = Math.round(i * pitch);
    const right = Math.round((i + 1) * pitch) - (pitch > 4 ? 2 : 0);
    context.fillRect(left, top(value), Math.max(right - left, 1), height);
  });
  context.fillStyle = "#f08c00";
  context.fillRect(0, top(mean) - 1, pitch * bytes.length, 2);
  byId("bars").onmousemove = ({ offsetX }) =>
    describeHolder(Math.max(0, Math.min(Math.floor(offsetX / pitch), bytes.length - 1)));
}

function showBalance() {
  const bytes = data.holders.map(measures[byId("measure").selectedIndex][1]);
  const most = largest(bytes);
  const least = bytes.reduce((a, b) => Math.min(a, b), most);
  const mean = sum(bytes) / (bytes.length || 1);
  byId("balance").textContent =
    `From ${bytesLabel(least)} to ${bytesLabel(most)} for each ${noun}.` +
    (most ? ` The fullest (${nameOf(bytes.indexOf(most))}) has ${(most / mean).toFixed(2)} times` +
            ` the mean of ${bytesLabel(mean)}, which is the orange line.` : "");
  drawBars(bytes, most, mean);
  state.buttons.forEach((button, holder) => {
    const fullness = bytes[holder] / (most || 1);
    const own = data.are_ranks ? `shard ${holder % sharding}` : `file ${holder}`;
    button.style.background = `hsl(212 60% ${94 - 58 * fullness}%)`;
    button.style.color = fullness > 0.7 ? "white" : "black";
    button.title = `${nameOf(holder)}: ${bytesLabel(bytes[holder])}`;
    if (bytes.length <= ROOMY) button.textContent = `${own}\n${bytesLabel(bytes[holder])}`;
  });
}

// ---- One tensor, as a matrix: its first axis by all the others. A box is [row, col, rows, cols].

// A flat range is the end of a row, whole rows, and the start of a row.
function* boxesOfRange(begin, end, width) {
  for (let at = begin; at < end; ) {
    const cols = Math.min(width - (at % width), end - at);
    const rows = cols === width ? Math.floor((end - at) / width) : 1;
    yield [Math.floor(at / width), at % width, rows, cols];
    at += rows * cols;
  }
}

function overlap(a, b) {
  const [row, col] = [Math.max(a[0], b[0]), Math.max(a[1], b[1])];
  const rows = Math.min(a[0] + a[2], b[0] + b[2]) - row;
  const cols = Math.min(a[1] + a[3], b[1] + b[3]) - col;
  return rows > 0 && cols > 0 ? [row, col, rows, cols] : null;
}

function* boxesByHolder([row, col, rows, cols, top, left, isTransposed, width, runs]) {
  const turn = (box) => (isTransposed ? [box[1], box[0], box[3], box[2]] : box);
  const block = [top, left, ...turn([0, 0, rows, cols]).slice(2)];
  for (const [holder, begin, count, repeats, step] of data.shared[runs])
    for (let n = 0; n < repeats; n++)
      for (const range of boxesOfRange(begin + n * step, begin + n * step + count, width)) {
        const met = overlap(range, block);
        const inside = met && turn([met[0] - top, met[1] - left, met[2], met[3]]);
        if (met) yield [holder + n, [row + inside[0], col + inside[1], inside[2], inside[3]]];
      }
}

// Boxes, each with all who hold it. Spare vocabulary rows are left out.
function partsOf(storedBoxes, [rows, cols]) {
  const parts = new Map();
  for (const storedBox of storedBoxes)
    for (const [holder, stored] of boxesByHolder(storedBox)) {
      const box = overlap(stored, [0, 0, rows, cols]);
      if (!box) continue;
      if (!parts.has(`${box}`)) parts.set(`${box}`, { box, holders: new Set() });
      parts.get(`${box}`).holders.add(holder);
    }
  return [...parts.values()]
    .map(({ box, holders }) => ({ box, holders: [...holders] }))
    .sort((a, b) => a.holders[0] - b.holders[0] || a.box[0] - b.box[0] || a.box[1] - b.box[1]);
}

const matrixOf = ({ shape }) => [shape[0] ?? 1, shape.slice(1).reduce((a, b) => a * b, 1)];

function namesOf(holders) {
  const more = holders.length > 4 ? ` and ${holders.length - 3} more` : "";
  return holders.slice(0, more ? 3 : 4).map(nameOf).join("; ") + more;
}

// Copies are diagonal stripes, in the colours of their first holders.
function fillPart(context, holders, [x, y, width, height]) {
  const STRIPE = 10;
  context.save();
  context.beginPath();
  context.rect(x, y, width, height);
  context.fillStyle = colourOf(holders[0]);
  context.fill();
  context.clip();
  context.lineWidth = STRIPE * Math.SQRT1_2;
  for (let i = 0; holders.length > 1 && i * STRIPE < width + height + STRIPE; i++) {
    context.strokeStyle = colourOf(holders[i % Math.min(holders.length, 8)]);
    context.stroke(new Path2D(`M${x + (i + 1) * STRIPE} ${y - STRIPE}l${-height - 20} ${height + 20}`));
  }
  context.restore();
}

function drawPicture() {
  const canvas = byId("picture");
  const [rows, cols] = matrixOf(state.tensor);
  const isVector = cols === 1; // it is drawn lying down
  const width = Math.min(byId("view").clientWidth, 760);
  const height = isVector ? 64 : 380;
  const context = contextOf(canvas, width, height);
  const [across, down] = isVector ? [width / rows, height] : [width / cols, height / rows];
  canvas.style.width = `${width}px`;
  context.font = "12px system-ui, sans-serif";
  context.textAlign = "center";
  for (const { box, holders } of state.parts) {
    const [row, col, tall, wide] = isVector ? [0, box[0], 1, box[2]] : box;
    const [x, y] = [Math.floor(col * across), Math.floor(row * down)];
    const w = Math.max(Math.floor((col + wide) * across) - x, 1);
    const h = Math.max(Math.floor((row + tall) * down) - y, 1);
    const isPassedOver = state.holder !== null && !holders.includes(state.holder);
    if (isPassedOver) context.globalCompositeOperation = "destination-over";
    context.globalAlpha = isPassedOver ? 0.12 : 1;
    fillPart(context, holders, [x, y, w, h]);
    const label = holders.length > 1 ? counted(holders.length, noun) : nameOf(holders[0]);
    context.globalCompositeOperation = "source-over";
    context.fillStyle = "black";
    if (h > 16 && context.measureText(label).width < w - 4)
      context.fillText(label, x + w / 2, y + h / 2 + 4);
  }
  canvas.onmousemove = ({ offsetX, offsetY }) => {
    const [x, y] = [Math.floor(offsetX / across), Math.floor(offsetY / down)];
    const point = isVector ? [x, 0, 1, 1] : [y, x, 1, 1];
    const holders = state.parts.filter(({ box }) => overlap(box, point)).flatMap((p) => p.holders);
    byId("point-detail").textContent = `[${isVector ? x : `${y}, ${x}`}] ${namesOf(holders)}`;
  };
}

function listParts() {
  const table = byId("parts");
  table.replaceChildren();
  const head = add(table, "tr");
  for (const title of ["Held by", "Rows", "Columns"]) add(head, "th", title);
  for (const { box, holders } of state.parts.slice(0, MOST_LISTED)) {
    const row = add(table, "tr");
    add(row, "td", namesOf(holders)).style.borderLeftColor = colourOf(holders[0]);
    add(row, "td", `${box[0]}:${box[0] + box[2]}`);
    add(row, "td", `${box[1]}:${box[1] + box[3]}`);
  }
  if (state.parts.length > MOST_LISTED)
    add(add(table, "tr"), "th", `and ${state.parts.length - MOST_LISTED} more`);
}

function showSlot() {
  const { name, shape, slots } = state.tensor;
  const [slot, dtype, storedBoxes] = slots[byId("slot").selectedIndex];
  state.parts = partsOf(data.shared[storedBoxes], matrixOf(state.tensor));
  const holders = new Set(state.parts.flatMap((part) => part.holders));
  const hasCopies = state.parts.some((part) => part.holders.length > 1);
  state.buttons.forEach((button, holder) => button.classList.toggle("holds", holders.has(holder)));
  byId("heading").textContent = `${name}  [${shape.join(", ")}]  ${dtype}`;
  byId("cut").textContent = !holders.size
    ? "No file stores this: it is empty, or a weight that is rounded from its master."
    : `Held by ${counted(holders.size, noun)}; not to scale.` +
      (hasCopies ? " Stripes are copies." : "") +
      ` Choose a ${noun} in the grid to see its parts alone.`;
  byId("point-detail").textContent = "";
  history.replaceState(null, "", `#${new URLSearchParams({ tensor: name, slot })}`);
  drawPicture();
  listParts();
}

function showTensor(tensor, slot) {
  state.tensor = tensor;
  byId("slot").replaceChildren();
  for (const [name] of tensor.slots) add(byId("slot"), "option", name).selected = name === slot;
  showSlot();
}

function listTensors() {
  const list = byId("tensors");
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  const found = [...data.tensors.entries()].filter(([, { name }]) =>
    words.every((word) => name.toLowerCase().includes(word)));
  list.replaceChildren();
  for (const [index, tensor] of found.slice(0, MOST_LISTED))
    Object.assign(add(list, "option", tensor.name), { value: index, selected: tensor === state.tensor });
  if (found.length > MOST_LISTED)
    add(list, "option", `and ${found.length - MOST_LISTED} more: filter by name`).disabled = true;
}

// ---- The page. ----

document.title = byId("path").textContent = data.path;
byId("summary").textContent = data.summary.replace(`${data.path}: `, "");
byId("holders-title").textContent = counted(data.holders.length, noun);
for (const [name] of measures) add(byId("measure"), "option", name);
buildGrid();
showBalance();
byId("measure").onchange = showBalance;

if (data.tensors.length) {
  const asked = new URLSearchParams(location.hash.slice(1));
  const first = data.tensors.find(({ name }) => name === asked.get("tensor")) ?? data.tensors[0];
  showTensor(first, asked.get("slot") ?? "moment1");
  listTensors();
  byId("filter").oninput = listTensors;
  byId("tensors").onchange = ({ target }) =>
    showTensor(data.tensors[target.value], byId("slot").value);
  byId("slot").onchange = showSlot;
  addEventListener("resize", () => [showBalance(), drawPicture()]);
}
