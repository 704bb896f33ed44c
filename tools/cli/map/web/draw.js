"use strict";
// Draws cards and links, and keeps them where they are: what appears later takes a free place.
// Text from the cluster only ever becomes textContent or an attribute's value.

const ROOMY = { height: 46, inset: 48, font: 14, rowGap: 26, columnGap: 38, step: 200, labelled: true };
const DENSE = { height: 26, inset: 30, font: 15, rowGap: 7, columnGap: 120, step: 120, labelled: false };
const DENSE_FROM = { cards: 40, links: 70 };
const LAID_OUT_LINKS_MAX = 2000;
const NAME_MAX = 63;
const LABELS_MAX = 80;
const HUES = [199, 262, 158, 308, 96, 226, 178, 284, 130];
const ICONS = {
  workload: "M0-7l6 3.5v7L0 7l-6-3.5v-7zM-6-3.5L0 0l6-3.5M0 0v7",
  StatefulSet: "M-6-4.5a6 2.5 0 1 0 12 0a6 2.5 0 1 0-12 0v9a6 2.5 0 0 0 12 0v-9M-6 0a6 2.5 0 0 0 12 0",
  Outside: "M-7 0a7 7 0 1 0 14 0a7 7 0 1 0-14 0h14M0-7c-4 4-4 10 0 14c4-4 4-10 0-14",
  Node: "M-7-6h14v5h-14zM-7 1h14v5h-14zM-4-3.5h1M-4 3.5h1",
  Service: "M0-6v5M-6 6v-7h12v7M0-1v7",
  ControlPlane: "M-5 0a5 5 0 1 0 10 0a5 5 0 1 0-10 0M0-8v16M-7-4L7 4M-7 4L7-4",
  Namespace: "M-7-7h6v6h-6zM1-7h6v6h-6zM-7 1h6v6h-6zM1 1h6v6h-6z",
};

const $ = id => document.getElementById(id);
const cards = new Map(), links = new Map(), hues = new Map();
const view = { x: 0, y: 0, scale: 1 };
const pen = document.createElement("canvas").getContext("2d");
const family = getComputedStyle(document.body).fontFamily;
const layoutScript = URL.createObjectURL(new Blob([$("layout").textContent], { type: "text/javascript" }));
let sizes = ROOMY, worker = null, laidOutCount = 0, labelKey = "", litCards = new Set(), litLinks = null;

function add(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

// These leave the document alone if nothing changes, which spares the browser its painting.
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (element.getAttribute(name) !== String(value)) element.setAttribute(name, value);
  }
}

function paint(element, namespace) {
  if (namespace && !hues.has(namespace)) hues.set(namespace, HUES[hues.size % HUES.length]);
  element.style.setProperty("--colour", namespace ? `hsl(${hues.get(namespace)} 78% var(--lightness))` : "var(--soft)");
  return element;
}

function widthOf(text, font) {
  pen.font = `${font} ${family}`;
  return Math.ceil(pen.measureText(text).width);
}

// ---- Places ----

const placed = items => [...items.values()].filter(item => item.element);

// A route is a list of points, joined by curves that leave and arrive level. This is the point at
// a share of the way along one such curve.
function along([x0, y0], [x1, y1], t) {
  return [x0 + (x1 - x0) * t * (1.5 - 1.5 * t + t * t), y0 + (y1 - y0) * t * t * (3 - 2 * t)];
}

function crosses(route, box) {
  return route.some((to, index) => {
    const from = route[index - 1];
    if (!from || Math.max(from[0], to[0]) < box.left || Math.min(from[0], to[0]) > box.right ||
        Math.max(from[1], to[1]) < box.top || Math.min(from[1], to[1]) > box.bottom) return false;
    const steps = Math.ceil(Math.hypot(to[0] - from[0], to[1] - from[1]) / 6);
    for (let step = 0; step <= steps; step++) {
      const [x, y] = along(from, to, step / steps);
      if (x > box.left && x < box.right && y > box.top && y < box.bottom) return true;
    }
    return false;
  });
}

const boxAt = (x, y, width, height) => ({ left: x - width / 2, right: x + width / 2, top: y - height / 2, bottom: y + height / 2 });
const boxOf = card => boxAt(card.x + card.width / 2, card.y, card.width + 12, sizes.height + 4);
const overlap = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;

function nearestFree(y, step, isFree) {
  for (let tries = 0; ; tries++) {
    const offset = Math.ceil(tries / 2) * step * (tries % 2 ? 1 : -1);
    if (isFree(y + offset)) return y + offset;
  }
}

// A late card goes in the column after its client, or before its server.
function placeLate(card) {
  const others = placed(cards), routes = placed(links).map(link => link.route);
  const client = card.links.find(link => link.from.element)?.from, server = card.links.find(link => link.to.element)?.to;
  const columns = others.map(other => other.x).sort((a, b) => a - b);
  if (client) card.x = columns.find(x => x > client.x + client.width) ?? client.x + client.width + sizes.step;
  else if (server) card.x = columns.findLast(x => x + card.width < server.x) ?? server.x - card.width - sizes.step;
  else card.x = columns[0] ?? 0;
  card.y = nearestFree((client || server)?.y ?? 0, (sizes.height + sizes.rowGap) / 2, y => {
    const box = boxOf({ ...card, y });
    return others.every(other => !overlap(box, boxOf(other))) && routes.every(route => !crosses(route, box));
  });
}

// A late link passes each column between its ends through the nearest gap.
function findStops({ from, to }) {
  const [left, right] = from.x < to.x ? [from, to] : [to, from], columns = new Map();
  for (const card of placed(cards)) {
    if (card.x > left.x + left.width && card.x + card.width < right.x) columns.set(card.x, [...columns.get(card.x) || [], card]);
  }
  const stops = [...columns].sort(([a], [b]) => a - b).map(([x, column]) => ({
    x, width: Math.max(...column.map(card => card.width)),
    y: nearestFree(left.y + (right.y - left.y) * (x - left.x) / (right.x - left.x), 3,
      y => column.every(card => Math.abs(card.y - y) > sizes.height / 2 + 2)),
  }));
  return left === from ? stops : stops.reverse();
}

// Denied links meet a card off its middle, so that they never hide behind allowed ones.
function routeOf({ from, to, verdict, stops }) {
  const forward = to.x > from.x + from.width, backward = from.x > to.x + to.width;
  const shift = ({ DROPPED: 0.3, AUDIT: -0.3 }[verdict] || (forward ? 0 : -0.15)) * sizes.height;
  const out = [from.x + (backward ? 0 : from.width), from.y + shift], end = [forward ? to.x - 7 : to.x + to.width + 7, to.y + shift];
  if (!forward && !backward) {
    const apart = from === to ? 8 : 0;
    return [[out[0], out[1] - apart], [Math.max(out[0], end[0]) + 26, (out[1] + end[1]) / 2], [end[0], end[1] + apart]];
  }
  const runs = stops.map(({ x, width, y }) => [[x, y], [x + width, y]]);
  return [out, ...runs.flatMap(run => forward ? run : run.reverse()), end];
}

// ---- Elements ----

function drawCard(card) {
  const { height, inset, labelled } = sizes, outside = !card.namespace;
  const group = card.element = paint(add($("cards"), "g", {
    class: outside ? "card outside" : "card", transform: `translate(${card.x} ${card.y})`,
    tabindex: -1, role: "button", "aria-label": card.id,
  }), card.namespace);
  group.item = card;
  add(group, "title", {}, card.id);
  add(group, "rect", { class: "box", y: -height / 2, width: card.width, height, rx: labelled ? 11 : 7 });
  if (labelled) add(group, "rect", { class: "badge", x: 10, y: -15, width: 30, height: 30, rx: 8 });
  add(group, "path", {
    class: "icon", transform: `translate(${labelled ? 25 : 16})`,
    d: Object.hasOwn(ICONS, card.kind) ? ICONS[card.kind] : ICONS.workload,
  });
  add(group, "text", { class: "name", x: inset, y: labelled ? -3 : 5 }, card.title);
  card.noteElement = labelled && add(group, "text", { class: "note", x: inset, y: 13 });
}

function drawLink(link) {
  const route = link.route = routeOf(link), allowed = link.verdict === "FORWARDED", end = route.at(-1);
  const isLoop = !link.stops.length && route.length === 3;
  const curve = ([x, y], index) => `C${(route[index][0] + x) / 2} ${route[index][1]} ${(route[index][0] + x) / 2} ${y} ${x} ${y}`;
  const d = `M${route[0]}` + (isLoop ? `Q${route[1][0]} ${route[0][1]} ${route[1]}T${end}` : route.slice(1).map(curve).join(""));
  const group = link.element = paint(add($(allowed ? "links" : "denials"), "g", {
    class: `link ${link.verdict}`, role: "button", tabindex: allowed ? -1 : 0,
    "aria-label": `${link.from.id} to ${link.to.id}, ${link.verdict.toLowerCase()}`,
  }), link.from.namespace);
  group.item = link;
  add(group, "path", { class: "reach", d });
  link.line = add(group, "path", { class: "line", d });
  add(group, "path", {
    class: "tip", transform: `translate(${end}) rotate(${end[0] < link.to.x ? 0 : 180})`,
    d: link.verdict === "DROPPED" ? "M-4-4l8 8M4-4l-8 8" : "M6 0l-9-5v10z",
  });
}

const labelWidth = link => widthOf(link.label, "10.5px") + 16;

// A label lies on its own line, clear of every card, label and other line. If there is no such
// place it is left out, and the panel has it.
function findSpot(link, taken, lines) {
  const curves = link.route.slice(1).map((to, index) => [link.route[index], to]);
  const own = sizes.labelled && link.stops.length ? [along(...curves[1], 0.5)] : [];
  const spots = [0.5, 0.35, 0.65, 0.2, 0.8].flatMap(share => curves.map(curve => along(...curve, share)));
  const width = labelWidth(link);
  return [...own, ...spots].find(([x, y]) => {
    const box = boxAt(x, y, width, 19);
    return taken.every(other => !overlap(box, other)) && lines.every(other => other === link || !crosses(other.route, box));
  });
}

function drawLabels() {
  const lines = placed(litLinks && !sizes.labelled ? litLinks : links);
  const urgent = link => link.verdict !== "FORWARDED" || link.troubled;
  const shown = [...lines.filter(urgent), ...lines.filter(link => !urgent(link) && (sizes.labelled || litLinks))].slice(0, LABELS_MAX);
  const key = JSON.stringify([lines.length, cards.size, shown.map(link => [link.id, link.label.length])]);
  if (key !== labelKey) {
    const taken = placed(cards).map(boxOf);
    labelKey = key;
    $("labels").replaceChildren();
    for (const link of shown) {
      const spot = findSpot(link, taken, lines), width = labelWidth(link);
      link.labelElement = spot && paint(add($("labels"), "g", { transform: `translate(${spot})` }), link.from.namespace);
      if (!spot) continue;
      taken.push(boxAt(...spot, width, 19));
      link.labelElement.item = link;
      add(link.labelElement, "rect", { x: -width / 2, y: -9, width, height: 18, rx: 9 });
      add(link.labelElement, "text", { y: 3.5 });
    }
  }
  for (const link of shown.filter(some => some.labelElement)) {
    const faint = litLinks ? !litLinks.has(link) : link.idle;
    setAttributes(link.labelElement, { class: `label ${link.verdict}${link.troubled ? " troubled" : ""}${faint ? " faint" : ""}` });
    setText(link.labelElement.lastChild, link.label);
  }
}

// Brings these links and their ends forward, or everything if given null.
function light(some) {
  litLinks = some && new Set(some);
  litCards = new Set((some || []).flatMap(link => [link.from, link.to]));
  $("map").classList.toggle("focused", Boolean(some));
  for (const card of placed(cards)) card.element.classList.toggle("lit", litCards.has(card));
  for (const link of placed(links)) link.element.classList.toggle("lit", Boolean(litLinks?.has(link)));
  drawLabels();
}

function drawMissing() {
  for (const card of cards.values()) {
    if (!card.element && card.x === undefined) placeLate(card);
    if (!card.element) drawCard(card);
    if (card.noteElement) setText(card.noteElement, card.note);
  }
  for (const link of links.values()) {
    link.stops ||= findStops(link);
    if (!link.element) drawLink(link);
    link.element.classList.toggle("idle", link.idle);
    link.element.classList.toggle("troubled", link.troubled);
    setAttributes(link.line, { "stroke-width": link.weight });
  }
  if (!$("cards").querySelector('[tabindex="0"]')) $("cards").firstChild?.setAttribute("tabindex", 0);
}

function measure(card) {
  card.title = card.name.length > NAME_MAX ? `${card.name.slice(0, NAME_MAX)}…` : card.name;
  const note = sizes.labelled ? widthOf(card.longestNote, "11px") : 0;
  card.width = sizes.inset + Math.max(widthOf(card.title, `600 ${sizes.font}px`), note) + 10;
}

// Lays everything out afresh, and calls back when it is drawn.
function layOut(done) {
  const nodes = [...cards.values()].sort((a, b) => a.id < b.id ? -1 : 1), index = new Map(nodes.map((card, at) => [card, at]));
  const between = [...links.values()].filter(link => link.from !== link.to).sort((a, b) => a.id < b.id ? -1 : 1);
  const stride = Math.ceil(between.length / LAID_OUT_LINKS_MAX), edges = between.filter((_, at) => at % stride === 0);
  sizes = cards.size >= DENSE_FROM.cards || links.size >= DENSE_FROM.links ? DENSE : ROOMY;
  nodes.forEach(measure);
  laidOutCount = cards.size;
  $("map").setAttribute("aria-busy", true);
  worker?.terminate();
  worker = new Worker(layoutScript);
  const finish = places => {
    const focused = document.activeElement?.item;
    worker.terminate();
    worker = null;
    for (const item of [...cards.values(), ...links.values()]) item.element = item.stops = item.x = undefined;
    for (const id of ["cards", "links", "denials"]) $(id).replaceChildren();
    places?.cards.forEach((place, at) => Object.assign(nodes[at], place));
    places?.links.forEach((stops, at) => edges[at].stops = stops);
    labelKey = "";
    $("map").classList.toggle("dense", sizes === DENSE);
    $("map").setAttribute("aria-busy", false);
    drawMissing();
    fit();
    done();
    focused?.element?.focus();
  };
  worker.onmessage = event => finish(event.data);
  worker.onerror = () => finish(null);
  worker.postMessage({
    sizes, aspect: $("map").clientHeight / $("map").clientWidth || 0, cards: nodes.map(card => ({ width: card.width, height: sizes.height })),
    links: edges.map(link => ({ from: index.get(link.from), to: index.get(link.to), width: labelWidth(link) + 12 })),
  });
}

// Makes the drawing show these cards and links. Only `afresh`, or a map that has more than
// doubled, moves those that are there.
function draw(wantedCards, wantedLinks, afresh, done) {
  for (const [have, wanted] of [[cards, wantedCards], [links, wantedLinks]]) {
    for (const [id, item] of have) {
      if (!wanted.has(id)) item.element?.remove();
      if (!wanted.has(id)) have.delete(id);
    }
    for (const [id, item] of wanted) have.set(id, Object.assign(have.get(id) || {}, item));
  }
  for (const card of cards.values()) {
    card.links = [];
    if (!card.width) measure(card);
  }
  for (const link of links.values()) {
    [link.from, link.to] = [cards.get(link.source), cards.get(link.destination)];
    for (const card of new Set([link.from, link.to])) card.links.push(link);
  }
  if (afresh || cards.size > 2 * laidOutCount) return layOut(done);
  if (worker) return;
  drawMissing();
  done();
}

// ---- Panning and zooming ----

function moveView(x, y, scale = view.scale) {
  Object.assign(view, { x, y, scale });
  $("scene").setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
}

function zoom(factor, x = $("map").clientWidth / 2, y = $("map").clientHeight / 2) {
  const scale = Math.min(4, Math.max(0.03, view.scale * factor));
  moveView(x - (x - view.x) * scale / view.scale, y - (y - view.y) * scale / view.scale, scale);
}

function fit() {
  const { clientWidth: width, clientHeight: height } = $("map"), box = $("scene").getBBox();
  const scale = Math.max(0.03, Math.min(1.2, (width - 56) / Math.max(1, box.width), (height - 32) / Math.max(1, box.height)));
  moveView(width / 2 - (box.x + box.width / 2) * scale, height / 2 - (box.y + box.height / 2) * scale, scale);
}

// Pans no further than it takes to see the element.
function reveal(element) {
  const frame = $("map").getBoundingClientRect(), box = element.getBoundingClientRect();
  const inward = (start, end) => Math.max(0, frame[start] + 16 - box[start]) || Math.min(0, frame[end] - 16 - box[end]);
  moveView(view.x + inward("left", "right"), view.y + inward("top", "bottom"));
}
