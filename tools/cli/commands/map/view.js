// Draws the data and answers the pointer. Names only ever become text nodes.

const ROOMY = { width: 164, height: 52, rowGap: 30, columnGap: 168 };
const DENSE = { width: 184, height: 30, rowGap: 12, columnGap: 84 };
const STRAIGHT_RUN = 96;
const DENSE_FROM = 40; // cards
const PANEL_ROWS = 40;
const HUES = [199, 262, 158, 28, 308, 86, 226, 178, 284, 56, 130];
const ICONS = {
  workload: "M0-7l6 3.5v7L0 7l-6-3.5v-7zM-6-3.5L0 0l6-3.5M0 0v7",
  StatefulSet: "M-6-4.5a6 2.5 0 1 0 12 0a6 2.5 0 1 0-12 0v9a6 2.5 0 0 0 12 0v-9M-6 0a6 2.5 0 0 0 12 0",
  Outside: "M-7 0a7 7 0 1 0 14 0a7 7 0 1 0-14 0h14M0-7c-4 4-4 10 0 14c4-4 4-10 0-14",
  Node: "M-7-6h14v5h-14zM-7 1h14v5h-14zM-4-3.5h1M-4 3.5h1",
  Service: "M0-6v5M-6 6v-7h12v7M0-1v7",
};

const $ = id => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const namespaces = [...new Set(data.nodes.map(node => node.namespace))].filter(Boolean).sort();
const chosenNamespaces = new Set();
const view = { x: 0, y: 0, scale: 1 };
let cards = [], links = [], sizes = ROOMY, bounds, chosen = null;

function add(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function colourOf(namespace) {
  const index = namespaces.indexOf(namespace);
  return `--colour: ${index < 0 ? "var(--soft)" : `hsl(${HUES[index % HUES.length]} 82% var(--lightness))`}`;
}

function rateText(rate) {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log10(rate + 0.5) / 3)));
  const value = rate / 1000 ** power;
  return `${value.toFixed(power && value < 10 ? 1 : 0)} ${["", "k", "M", "G", "T"][power]}B/s`;
}

const sum = (items, field) => items.reduce((total, item) => total + (item[field] || 0), 0);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const isDns = edge => edge.port.startsWith("53/") && edge.verdict === "FORWARDED";

function shorten(element, width) {
  const whole = element.textContent;
  if (element.getComputedTextLength() > width) element.classList.add("long");
  for (let keep = Math.min(whole.length, 60); keep > 2 && element.getComputedTextLength() > width; keep--) {
    element.textContent = whole.slice(0, Math.ceil(keep * 0.65)) + "…" + whole.slice(whole.length - Math.floor(keep * 0.35));
  }
}

// One link for each pair of cards and verdict, whatever the ports.
function selectGraph() {
  const byId = new Map(data.nodes.map(node => [node.id, { ...node, links: [] }]));
  const byEnds = new Map();
  for (const edge of data.edges) {
    const from = byId.get(edge.source), to = byId.get(edge.destination);
    if (!$("show-dns").checked && isDns(edge)) continue;
    if ($("only-denied").checked && edge.verdict === "FORWARDED") continue;
    if (chosenNamespaces.size && !chosenNamespaces.has(from.namespace) && !chosenNamespaces.has(to.namespace)) continue;
    const key = JSON.stringify([from.id, to.id, edge.verdict]);
    if (!byEnds.has(key)) byEnds.set(key, { from, to, verdict: edge.verdict, edges: [] });
    byEnds.get(key).edges.push(edge);
  }
  links = [...byEnds.keys()].sort().map(key => byEnds.get(key));
  for (const link of links) {
    link.rate = sum(link.edges, "bytesPerSecond");
    for (const card of new Set([link.from, link.to])) card.links.push(link);
  }
  cards = [...byId.values()].filter(card => card.links.length).sort((a, b) => a.id < b.id ? -1 : 1);
}

function drawCard(card) {
  const { width, height } = sizes, dense = sizes === DENSE, textX = dense ? 30 : 48;
  const group = card.element = add($("cards"), "g", {
    class: card.namespace ? "card" : "card outside", style: colourOf(card.namespace),
    transform: `translate(${card.x} ${card.y})`, tabindex: 0, role: "button", "aria-label": card.id,
  });
  add(group, "title", {}, card.id);
  add(group, "rect", { class: "box", y: -height / 2, width, height, rx: dense ? 7 : 11 });
  if (!dense) add(group, "rect", { class: "badge", x: 10, y: -15, width: 30, height: 30, rx: 8 });
  add(group, "path", {
    class: "icon", transform: `translate(${dense ? 16 : 25})`,
    d: Object.hasOwn(ICONS, card.kind) ? ICONS[card.kind] : ICONS.workload,
  });
  shorten(add(group, "text", { class: "name", x: textX, y: dense ? 5 : -3 }, card.name), width - textX - 6);
  if (!dense) {
    const rate = sum(card.links, "rate"), place = card.namespace || card.kind.toLowerCase();
    shorten(add(group, "text", { class: "note", x: textX, y: 13 }, rate ? `${place} · ${rateText(rate)}` : place), width - textX - 6);
  }
  group.onpointerenter = () => light([card]);
  group.onpointerleave = restoreLight;
  group.onclick = event => { event.stopPropagation(); choose(card); };
  group.onkeydown = event => event.key === "Enter" && choose(card);
}

// Denied links meet a card off its middle, so that they never hide behind allowed ones. A link that
// has one side of a card to itself runs straight there, which gives its label a place of its own.
function pathOf(link) {
  const shift = { FORWARDED: 0, DROPPED: 0.3, AUDIT: -0.3 }[link.verdict] * sizes.height;
  if (link.from === link.to) {
    const x = link.from.x + sizes.width, y = link.from.y + shift;
    return { d: `M${x} ${y - 7}c30 -14 34 22 8 14`, tip: [x + 1, y + 7], turn: 180 };
  }
  const yOf = stop => stop.y + (stop.lane ? 0 : shift || (link.backward ? -0.2 * sizes.height : 0));
  const alone = side => link[side].links.every(other => other === link || other[side] !== link[side]);
  const straight = sizes === ROOMY && (alone("right") ? "right" : alone("left") && "left");
  const { left, right } = link, room = 7, start = left.x + sizes.width;
  let x = start + (link.backward ? room : 0), y = yOf(left), d = `M${x} ${y}`;
  if (straight === "left") d += `H${x += STRAIGHT_RUN}`;
  for (const stop of link.route.slice(1)) {
    const end = stop.x - (stop.lane || link.backward ? 0 : room);
    const bend = end - (stop === right && straight === "right" ? STRAIGHT_RUN : 0), middle = (x + bend) / 2;
    d += `C${middle} ${y} ${middle} ${yOf(stop)} ${bend} ${yOf(stop)}H${stop.lane ? stop.x + sizes.width : end}`;
    [x, y] = [stop.x + sizes.width, yOf(stop)];
  }
  link.spot = straight === "right" ? { x: right.x - 66, y: yOf(right) } : straight && { x: start + 62, y: yOf(left) };
  return link.backward ? { d, tip: [start + 1, yOf(left)], turn: 180 } : { d, tip: [right.x - 1, yOf(right)], turn: 0 };
}

function drawLink(link, heaviest) {
  const { d, tip, turn } = pathOf(link), dropped = link.verdict === "DROPPED";
  link.element = add($("links"), "g", { class: `link ${link.verdict}`, style: colourOf(link.from.namespace) });
  link.line = add(link.element, "path", {
    class: "line", d, "stroke-width": dropped ? 1.8 : 1.2 + 4.3 * (link.rate / heaviest) ** 0.4,
  });
  add(link.element, "path", {
    class: "tip", transform: `translate(${tip}) rotate(${turn})`,
    d: dropped ? "M-10-4l8 8M-2-4l-8 8" : "M0 0l-9-5v10z",
  });
}

function labelText(link) {
  const ports = [...new Set(link.edges.map(edge => edge.port.replace(/^\d/, ":$&").replace("/TCP", "")))];
  const port = ports.length > 2 ? `${ports.length} ports` : ports.join(", ");
  if (link.verdict !== "DROPPED") return `${port} · ${rateText(link.rate)}`;
  return `${port} ${link.edges.every(edge => edge.reason.startsWith("POLICY_")) ? "denied" : "dropped"}`;
}

// Each label takes its link's own place, or else the free spot nearest to the middle. Denied and
// heavy links choose first, and a label with no free spot is left out: the panel has it.
function drawLabels(shown) {
  const taken = cards.map(card => ({ x: card.x + sizes.width / 2, y: card.y, width: sizes.width + 16, height: sizes.height }));
  const weight = link => link.verdict === "FORWARDED" ? link.rate : Number.MAX_VALUE;
  $("labels").replaceChildren();
  for (const link of [...shown].sort((a, b) => weight(b) - weight(a))) {
    const group = add($("labels"), "g", { class: `label ${link.verdict}`, style: colourOf(link.from.namespace) });
    const box = add(group, "rect", { y: -9, height: 18, rx: 9 });
    const width = add(group, "text", { y: 3.5 }, labelText(link)).getComputedTextLength() + 14;
    // Lanes are shared, so a label keeps to the part of its link before the first.
    const length = link.route?.length > 2 ? Math.hypot(sizes.columnGap, link.route[1].y - link.left.y) : link.line.getTotalLength();
    const along = [0.5, 0.42, 0.58, 0.34, 0.66, 0.26, 0.74, 0.18, 0.82]
      .map(share => link.line.getPointAtLength(share * length));
    const spot = [link.spot, ...along]
      .find(at => at && taken.every(other =>
        Math.abs(at.x - other.x) > (width + other.width) / 2 || Math.abs(at.y - other.y) > (19 + other.height) / 2));
    if (!spot) { group.remove(); continue; }
    taken.push({ x: spot.x, y: spot.y, width, height: 19 });
    box.setAttribute("x", -width / 2);
    box.setAttribute("width", width);
    group.setAttribute("transform", `translate(${spot.x} ${spot.y})`);
  }
}

// Brings these cards and their neighbours forward, or everything if given null.
function light(centres) {
  const litLinks = new Set((centres || []).flatMap(card => card.links));
  const litCards = new Set([...litLinks].flatMap(link => [link.from, link.to]));
  $("map").classList.toggle("focused", centres !== null);
  for (const card of cards) card.element.classList.toggle("lit", litCards.has(card));
  for (const link of links) link.element.classList.toggle("lit", litLinks.has(link));
  drawLabels(centres ? litLinks : links.filter(link => sizes === ROOMY || link.verdict !== "FORWARDED"));
}

function restoreLight() {
  const text = $("search").value.trim().toLowerCase();
  light(text ? cards.filter(card => card.id.toLowerCase().includes(text)) : chosen && [chosen]);
}

function addRows(title, edges, peerOf) {
  if (!edges.length) return;
  add($("panel"), "h3", {}, title);
  const weight = edge => edge.verdict === "FORWARDED" ? edge.bytesPerSecond : Number.MAX_VALUE;
  for (const edge of edges.sort((a, b) => weight(b) - weight(a)).slice(0, PANEL_ROWS)) {
    const row = add($("panel"), "div", { class: `row ${edge.verdict}` }), dropped = edge.verdict === "DROPPED";
    add(row, "span", {}, dropped ? counted(edge.packets, "drop") : rateText(edge.bytesPerSecond));
    add(row, "b", {}, peerOf(edge));
    add(row, "p", {}, [
      edge.port, dropped ? edge.reason : counted(edge.connections, "connection"),
      edge.service && `via ${edge.service}`,
      edge.deniedBy && `${dropped ? "denied" : "would be denied"} by ${edge.deniedBy.join(", ")}`,
    ].filter(Boolean).join(" · "));
  }
  if (edges.length > PANEL_ROWS) add($("panel"), "p", {}, `and ${edges.length - PANEL_ROWS} more`);
}

function choose(card) {
  chosen = card;
  for (const other of cards) other.element.classList.toggle("chosen", other === card);
  $("panel").replaceChildren();
  $("panel").hidden = !card;
  restoreLight();
  if (!card) return;
  $("panel").classList.toggle("left", card.x * view.scale + view.x > $("map").clientWidth / 2);
  add($("panel"), "h2", {}, card.name);
  add($("panel"), "p", {}, card.namespace ? `${card.kind} in ${card.namespace}` : card.kind);
  addRows("Incoming", data.edges.filter(edge => edge.destination === card.id), edge => edge.source);
  addRows("Outgoing", data.edges.filter(edge => edge.source === card.id), edge => edge.destination);
}

function applyView() {
  $("scene").setAttribute("transform", `translate(${view.x} ${view.y}) scale(${view.scale})`);
}

function fit() {
  const width = $("map").clientWidth, height = $("map").clientHeight, margin = 72;
  view.scale = Math.min(1.3, (width - margin) / Math.max(1, bounds.width), (height - margin / 2) / Math.max(1, bounds.height));
  view.x = (width - bounds.width * view.scale) / 2;
  view.y = (height - bounds.height * view.scale) / 2 - bounds.top * view.scale;
  applyView();
}

function draw() {
  selectGraph();
  sizes = cards.length >= DENSE_FROM ? DENSE : ROOMY;
  bounds = layOut(cards, links, sizes);
  $("map").classList.toggle("dense", sizes === DENSE);
  $("empty").hidden = cards.length > 0;
  $("cards").replaceChildren();
  $("links").replaceChildren();
  const heaviest = links.reduce((most, link) => Math.max(most, link.rate), 1);
  for (const allowed of [true, false]) {
    for (const link of links) if ((link.verdict === "FORWARDED") === allowed) drawLink(link, heaviest);
  }
  cards.forEach(drawCard);
  choose(null);
  fit();
}

function fillBars() {
  const dropped = data.edges.filter(edge => edge.verdict === "DROPPED");
  const clock = time => time.slice(0, 19).replace("T", " ");
  $("span").textContent = data.from ? `${clock(data.from)} to ${clock(data.to).replace(data.from.slice(0, 10), "")} UTC` : "";
  if (data.lostEvents) add($("span"), "b", {}, ` · ${counted(data.lostEvents, "event")} lost`);
  if (data.incomplete) add($("span"), "b", {}, " · some nodes did not answer");
  for (const [name, value, style] of [
    ["workloads", data.nodes.filter(node => node.namespace && node.kind !== "Service").length, ""],
    ["connections", sum(data.edges, "connections").toLocaleString("en"), ""],
    ["traffic", rateText(sum(data.edges, "bytesPerSecond")), ""],
    ["dropped packets", sum(dropped, "packets").toLocaleString("en"), dropped.length ? "DROPPED" : ""],
  ]) {
    const total = add($("totals"), "div", { class: style });
    add(total, "dt", {}, name);
    add(total, "dd", {}, value);
  }
  for (const namespace of namespaces) {
    const button = add($("namespaces"), "button", { style: colourOf(namespace), "aria-pressed": false }, namespace);
    button.onclick = () => {
      if (!chosenNamespaces.delete(namespace)) chosenNamespaces.add(namespace);
      button.setAttribute("aria-pressed", chosenNamespaces.has(namespace));
      draw();
    };
  }
  // Nearly every workload asks DNS, which would bury the rest.
  $("show-dns").parentElement.hidden = !data.edges.some(isDns);
  $("show-dns").checked = data.edges.filter(isDns).length <= 4 || data.edges.every(isDns);
}

function listen() {
  const map = $("map");
  let dragged = 0;
  map.onpointerdown = () => dragged = 0;
  map.onpointermove = event => {
    if (!event.buttons) return;
    dragged += Math.hypot(event.movementX, event.movementY);
    view.x += event.movementX;
    view.y += event.movementY;
    applyView();
  };
  map.onclick = () => dragged < 4 && choose(null);
  map.ondblclick = window.onresize = fit;
  map.addEventListener("wheel", event => {
    const frame = map.getBoundingClientRect(), x = event.clientX - frame.left, y = event.clientY - frame.top;
    const factor = Math.min(4, Math.max(0.05, view.scale * Math.exp(-event.deltaY / 500))) / view.scale;
    event.preventDefault();
    Object.assign(view, { x: x - (x - view.x) * factor, y: y - (y - view.y) * factor, scale: view.scale * factor });
    applyView();
  }, { passive: false });
  document.onkeydown = event => event.key === "Escape" && choose(null);
  $("search").oninput = restoreLight;
  $("show-dns").onchange = $("only-denied").onchange = draw;
}

fillBars();
listen();
draw();
