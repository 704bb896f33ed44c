// What the map shows: the filters and the selection, which live in the URL, and the side panel.

const FOLD_FROM = 150; // cards, above which each namespace becomes one
const PANEL_ROWS = 40;
const IDLE_S = 120;
const TROUBLE_SHARE = 0.01;
const SEGMENT_BYTES = 1400;
const FILTERS = ["namespace", "verdict", "within", "dns"];

// The live page fills these in.
const live = { on: false, onChange() {} };
let data = { nodes: [], edges: [] }, state = new URLSearchParams(location.hash.slice(1));
let drawnFor = null, panelKey = "", hovered = null, showsDns = null, folded = false;

const get = name => state.get(name) || "";
const sum = (items, value) => items.reduce((total, item) => total + (value(item) || 0), 0);
const number = new Intl.NumberFormat("en").format;
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const isDns = edge => edge.port.startsWith("53/") && edge.verdict === "FORWARDED";
const rateOf = edge => live.on ? edge.recentBytesPerSecond : edge.bytesPerSecond;
const ageOf = edge => edge.lastSeen ? (Date.parse(data.to) - Date.parse(edge.lastSeen)) / 1000 : 0;
const linkId = (source, destination, verdict) => JSON.stringify([source, destination, verdict]);
const selected = () => get("workload") ? cards.get(get("workload")) : links.get(linkId(get("from"), get("to"), get("edge")));

function bytesText(bytes) {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log10(bytes + 0.5) / 3))), value = bytes / 1000 ** power;
  return `${value.toFixed(power && value < 10 ? 1 : 0)} ${["", "k", "M", "G", "T"][power]}B`;
}

function durationText(seconds) {
  const [size, unit] = [[3600, "hour"], [60, "minute"]].find(([some]) => seconds >= 2 * some) || [1, "second"];
  return counted(Math.round(seconds / size), unit);
}

// Each kind of trouble with TCP, and whether there is enough of it to mark the link. With `lately`,
// only what the edges have gained since the live page's earlier sums counts.
function troublesOf(edges, lately) {
  const earlier = lately ? edges.map(edge => edge.earlier).filter(Boolean) : [];
  const amount = value => sum(edges, value) - sum(earlier, value);
  const count = (...fields) => amount(edge => sum(fields, field => edge.health?.[field]));
  const connections = amount(edge => edge.connections), segments = amount(edge => edge.bytes + edge.replyBytes) / SEGMENT_BYTES;
  return [
    ["failed connect", count("failedConnects"), connections],
    ["retransmit", count("retransmits", "replyRetransmits"), segments + 5 * connections],
    ["reset", count("resets"), connections],
    ["zero window", count("zeroWindows", "replyZeroWindows"), segments],
  ].filter(([, times]) => times > 0).map(([noun, times, whole]) => ({ text: `${counted(times, noun)}${earlier.length ? " lately" : ""}`, serious: times >= TROUBLE_SHARE * whole }));
}

function describeLink(link) {
  const ports = [...new Set(link.edges.map(edge => edge.port.replace(/^\d/, ":$&").replace("/TCP", "")))].sort();
  const port = ports.length > 2 ? `${ports.length} ports` : ports.join(", ");
  const trouble = [...troublesOf(link.edges), ...troublesOf(link.edges, true)].find(some => some.serious);
  link.rate = sum(link.edges, rateOf);
  link.weight = (link.verdict === "DROPPED" ? 1.8 : 1.2 + Math.round(Math.max(0, Math.log10(link.rate + 1) - 3) * 2) * 0.4).toFixed(1);
  link.idle = live.on && link.edges.every(edge => ageOf(edge) > IDLE_S);
  link.troubled = Boolean(trouble);
  if (link.verdict === "DROPPED") link.label = `${port} ${link.edges.every(edge => edge.reason.startsWith("POLICY_")) ? "denied" : "dropped"}`;
  else link.label = `${port} · ${trouble ? trouble.text : `${bytesText(link.rate)}/s`}`;
}

const isFound = id => id.toLowerCase().includes(get("search").trim().toLowerCase());

function chooseEdges(nodes) {
  const inNamespace = id => nodes.get(id).namespace === get("namespace");
  // Nearly every workload asks DNS, which would bury the rest.
  if (showsDns === null && data.edges.length) showsDns = data.edges.filter(isDns).length <= 4 || data.edges.every(isDns);
  $("dns").checked = get("dns") ? get("dns") === "1" : showsDns;
  return data.edges.filter(edge => ($("dns").checked || !isDns(edge)) &&
    (!get("verdict") || edge.verdict === get("verdict")) &&
    (!get("within") || ageOf(edge) <= Number(get("within"))) &&
    (!get("namespace") || inNamespace(edge.source) || inNamespace(edge.destination)));
}

// One link for each pair of cards and verdict, whatever the ports. A map that is too large to read
// shows only what is searched for, and then folds all but the chosen namespace.
function chooseGraph() {
  const nodes = new Map(data.nodes.map(node => [node.id, node])), wantedCards = new Map(), wantedLinks = new Map();
  const isLarge = some => new Set(some.flatMap(edge => [edge.source, edge.destination])).size > FOLD_FROM;
  let edges = chooseEdges(nodes);
  const narrowed = get("search") && isLarge(edges), filters = [...FILTERS.map(get), narrowed ? get("search") : ""].join();
  const changed = filters !== drawnFor, wasFolded = folded;
  if (narrowed) edges = edges.filter(edge => isFound(edge.source) || isFound(edge.destination));
  if (changed || cards.size > FOLD_FROM) folded = isLarge(edges) && new Set(data.nodes.map(node => node.namespace).filter(Boolean)).size > 1;
  drawnFor = filters;
  const cardOf = id => {
    const node = nodes.get(id), { namespace } = node;
    const card = folded && namespace && namespace !== get("namespace") ? { id: `${namespace}/`, name: namespace, namespace, kind: "Namespace" } : node;
    if (!wantedCards.has(card.id)) wantedCards.set(card.id, { ...card, members: new Set(), rate: 0 });
    wantedCards.get(card.id).members.add(id);
    return card.id;
  };
  for (const edge of edges) {
    const source = cardOf(edge.source), destination = cardOf(edge.destination), id = linkId(source, destination, edge.verdict);
    if (!wantedLinks.has(id)) wantedLinks.set(id, { id, source, destination, verdict: edge.verdict, edges: [] });
    wantedLinks.get(id).edges.push(edge);
    for (const end of new Set([source, destination])) wantedCards.get(end).rate += rateOf(edge) || 0;
  }
  wantedLinks.forEach(describeLink);
  for (const card of wantedCards.values()) {
    const place = card.kind === "Namespace" ? counted(card.members.size, "workload") : card.namespace || card.kind.replace("ControlPlane", "cluster").toLowerCase();
    card.note = card.rate ? `${place} · ${bytesText(card.rate)}/s` : place;
    card.longestNote = `${place} · 888 MB/s`;
  }
  return [wantedCards, wantedLinks, changed || folded !== wasFolded];
}

// ---- The panel ----

function describeEdge(edge) {
  const dropped = edge.verdict === "DROPPED", handshake = edge.health?.handshakeSeconds;
  return {
    amount: dropped ? counted(edge.packets, "drop") : `${bytesText(rateOf(edge))}/s`,
    facts: [
      edge.port, dropped ? edge.reason : `${counted(edge.connections, "connection")}, ${bytesText(edge.bytes + edge.replyBytes)}`,
      edge.service && `via ${edge.service}`, handshake && `handshake ${(handshake * 1000).toPrecision(2) * 1} ms`,
      edge.deniedBy && `${dropped ? "denied" : "would be denied"} by ${edge.deniedBy.join(", ")}`,
      ageOf(edge) > IDLE_S && `last seen ${durationText(ageOf(edge))} ago`,
    ].filter(Boolean).join(" · "),
    trouble: [...troublesOf([edge]), ...(edge.earlier ? troublesOf([edge], true) : [])].map(some => some.text).join(" · "),
  };
}

// Rows are remade only when they come or go, so that an update does not take the focus away.
function fillPanel(item) {
  const isCard = !item.edges, order = ({ edge }) => `${edge.verdict === "FORWARDED"} ${edge.source} ${edge.destination} ${edge.port} ${edge.reason}`;
  const rowsOf = some => some.flatMap(link => link.edges.map(edge => ({ link, edge }))).sort((a, b) => order(a) < order(b) ? -1 : 1);
  const groups = isCard
    ? [["Incoming", rowsOf(item.links.filter(link => link.to === item)), edge => edge.source],
       ["Outgoing", rowsOf(item.links.filter(link => link.from === item)), edge => edge.destination]]
    : [["Traffic", rowsOf([item]), edge => edge.source === item.source && edge.destination === item.destination ? edge.port : `${edge.source} → ${edge.destination}`]];
  const key = JSON.stringify([item.id, groups.map(([, rows]) => rows.map(order))]);
  setText($("title"), isCard ? item.name : `${item.from.name} → ${item.to.name}`);
  setText($("subtitle"), !isCard ? `${item.source} to ${item.destination}` : item.namespace && item.kind !== "Namespace" ? `${item.kind} in ${item.namespace}` : item.kind);
  if (key !== panelKey) {
    panelKey = key;
    $("rows").replaceChildren();
    for (const [title, rows, nameOf] of groups.filter(group => group[1].length)) {
      add($("rows"), "h3", {}, title);
      for (const { link, edge } of rows.slice(0, PANEL_ROWS)) {
        const row = add($("rows"), "button", { class: `row ${edge.verdict}` });
        for (const [tag, text] of [["span"], ["b", nameOf(edge)], ["small"], ["em"]]) add(row, tag, {}, text);
        row.onclick = () => {
          select(link, edge);
          $("title").focus();
        };
      }
      if (rows.length > PANEL_ROWS) add($("rows"), "p", {}, `and ${rows.length - PANEL_ROWS} more`);
    }
  }
  const elements = $("rows").querySelectorAll(".row");
  groups.flatMap(([, rows]) => rows.slice(0, PANEL_ROWS)).forEach(({ edge }, index) => {
    const { amount, facts, trouble } = describeEdge(edge), [span, name, small, em] = elements[index].children;
    setText(span, amount);
    setText(small, name.textContent === edge.port ? facts.slice(edge.port.length + 3) : facts);
    setText(em, trouble);
  });
}

function relight() {
  const item = hovered?.element?.isConnected ? hovered : selected();
  const found = get("search") && [...cards.values()].filter(card => [...card.members].some(isFound));
  // On a small map a chosen link stands out by its halo alone.
  light(item ? item.links || (sizes.labelled ? null : [item]) : found ? found.flatMap(card => card.links) : null);
}

function showSelection() {
  const item = selected(), opens = item && $("panel").hidden;
  for (const element of $("scene").querySelectorAll(".chosen")) if (element !== item?.element) element.classList.remove("chosen");
  item?.element?.classList.add("chosen");
  $("panel").hidden = !item;
  if (item) fillPanel(item);
  if (opens && item.element) reveal(item.element);
  relight();
  live.onChange();
}

// ---- The bars ----

function fillBars() {
  const clock = time => time.slice(0, 19).replace("T", " "), shown = [...links.values()].flatMap(link => link.edges);
  const drops = sum(shown, edge => edge.packets), namespaces = [...new Set([get("namespace"), ...data.nodes.map(node => node.namespace)])].filter(Boolean).sort();
  setText($("span"), !data.from ? "" : live.on ? `Totals of the last ${durationText(data.seconds)}, rates of the last 30 seconds`
    : `${clock(data.from)} to ${clock(data.to).replace(data.from.slice(0, 10), "")} UTC`);
  setText($("caveats"), [
    data.lostEvents && `${counted(data.lostEvents, "event")} lost`, !live.on && data.incomplete && "some nodes did not answer",
    data.completeFrom && `rare traffic before ${clock(data.completeFrom)} UTC may be missing`,
  ].filter(Boolean).map(text => ` · ${text}`).join(""));
  [
    number(sum([...cards.values()], card => card.namespace && card.kind !== "Service" ? card.members.size : 0)),
    number(sum(shown, edge => edge.connections)), `${bytesText(sum(shown, rateOf))}/s`, number(drops),
  ].forEach((text, index) => setText($("totals").children[index].lastChild, text));
  $("totals").lastElementChild.classList.toggle("DROPPED", drops > 0);
  if ([...$("namespace").options].slice(1).map(option => option.value).join() !== namespaces.join()) {
    $("namespace").length = 1;
    for (const namespace of namespaces) add($("namespace"), "option", { value: namespace }, namespace);
  }
  for (const name of ["namespace", "verdict", "within", "search"]) if ($(name).value !== get(name)) $(name).value = get(name);
  $("empty").hidden = cards.size > 0;
}

function show(next = data) {
  data = next;
  document.documentElement.classList.toggle("dark", get("theme") ? get("theme") === "dark" : matchMedia("(prefers-color-scheme: dark)").matches);
  draw(...chooseGraph(), showSelection);
  fillBars();
}

function change(values, redraw = show) {
  for (const [name, value] of Object.entries(values)) value ? state.set(name, value) : state.delete(name);
  hovered = null;
  history.replaceState(null, "", `#${state}`);
  redraw();
}

// Choosing a folded namespace opens it.
function select(item, edge) {
  const link = item?.edges ? item : {}, card = item?.links ? item : {}, opens = card.kind === "Namespace";
  if (opens) state.set("namespace", card.namespace);
  const { port, source, destination } = edge || {}, client = source !== link.source && source, server = destination !== link.destination && destination;
  change({ workload: !opens && card.id, from: link.source, to: link.destination, edge: link.verdict, port, client, server }, opens ? show : showSelection);
}

// ---- The pointer and the keyboard ----

function focusNext(card, [dx, dy]) {
  const cost = other => {
    const ahead = (other.x - card.x) * dx + (other.y - card.y) * dy, aside = Math.abs((other.x - card.x) * dy) + Math.abs((other.y - card.y) * dx);
    return ahead > 0 ? ahead + 3 * aside : Infinity;
  };
  placed(cards).reduce((best, other) => cost(other) < cost(best) ? other : best, card).element.focus();
}

function onKey(event) {
  const arrow = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key], { item } = event.target;
  const button = [...document.querySelectorAll("[aria-keyshortcuts]:not([hidden])")].find(some => some.ariaKeyShortcuts === event.key);
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "Escape") {
    if ($("panel").contains(event.target)) selected()?.element?.focus();
    return select(null);
  }
  if (event.target.matches("input[type=search], select")) return;
  if (item && (event.key === "Enter" || event.key === " ")) {
    select(item);
    if (!$("panel").hidden) $("title").focus();
  } else if (item?.links && arrow) focusNext(item, arrow);
  else if (["+", "=", "-"].includes(event.key)) zoom(event.key === "-" ? 0.8 : 1.25);
  else if (button) button.matches("input") ? button.focus() : button.click();
  else return;
  event.preventDefault();
}

function listen() {
  const map = $("map"), itemOf = event => event.target.closest("#scene g g")?.item;
  let dragged = 0;
  const hover = item => {
    if (item === hovered) return;
    hovered = item;
    relight();
  };
  map.onpointerdown = () => dragged = 0;
  map.onpointermove = event => {
    if (!event.buttons) return hover(itemOf(event)?.links ? itemOf(event) : null);
    dragged += Math.hypot(event.movementX, event.movementY);
    moveView(view.x + event.movementX, view.y + event.movementY);
  };
  map.onpointerleave = () => hover(null);
  map.onclick = event => dragged < 4 && select(itemOf(event));
  map.ondblclick = window.onresize = $("fit").onclick = fit;
  map.addEventListener("wheel", event => {
    const frame = map.getBoundingClientRect();
    event.preventDefault();
    zoom(Math.exp(-event.deltaY / 500), event.clientX - frame.left, event.clientY - frame.top);
  }, { passive: false });
  // The cards are one stop for the Tab key, and the arrows move among them.
  document.addEventListener("focusin", ({ target }) => {
    if (!target.item) return;
    if (target.item.links) for (const card of placed(cards)) setAttributes(card.element, { tabindex: card === target.item ? 0 : -1 });
    if (target.matches(":focus-visible")) reveal(target);
  });
  document.onkeydown = onKey;
  for (const name of ["namespace", "verdict", "within", "search"]) $(name).oninput = () => change({ [name]: $(name).value });
  $("dns").onchange = () => change({ dns: $("dns").checked ? "1" : "0" });
  $("theme").onclick = () => change({ theme: document.documentElement.classList.contains("dark") ? "light" : "dark" });
  $("tidy").onclick = () => layOut(showSelection);
  $("close").onclick = () => select(null);
  matchMedia("(prefers-color-scheme: dark)").onchange = () => show();
  window.onhashchange = () => {
    state = new URLSearchParams(location.hash.slice(1));
    show();
  };
}

listen();
