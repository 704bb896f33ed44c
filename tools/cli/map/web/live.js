// Keeps the map up to date from the weft that served it, and adds the table of flows.

const POLL_MS = 1000;
const TIMEOUT_MS = 15000;
const LATELY_MS = 60000;
let snapshots = [], tableQuery = null, tableText = "", question = "", agentsText = "", hasData = false;

async function fetchJson(name, query = "") {
  const reply = await fetch(`${name}?${query}`, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!reply.ok) throw new Error(reply.statusText);
  return reply.json();
}

function showAgents(agents, gaps) {
  const silent = agents.filter(agent => agent.problem), text = JSON.stringify([agents, gaps]);
  if (text === agentsText) return;
  agentsText = text;
  $("agents").className = silent.length || !agents.length ? "DROPPED" : gaps.length ? "AUDIT" : "";
  setText($("heard"), !agents.length ? "weft ui does not answer"
    : `Hearing ${agents.length - silent.length} of ${counted(agents.length, "node")}${gaps.length ? ", with gaps" : ""}`);
  $("nodes").replaceChildren();
  for (const agent of silent) add($("nodes"), "li", { class: "DROPPED" }, `${agent.name}: ${agent.problem}`);
  for (const gap of gaps) add($("nodes"), "li", { class: "AUDIT" }, gap);
  add($("nodes"), "li", {}, `Heard: ${agents.filter(agent => !agent.problem).map(agent => agent.name).join(", ") || "none"}`);
}

function queryForTable() {
  const item = selected(), query = new URLSearchParams();
  if (item?.edges) for (const name of ["source", "destination", "verdict"]) query.append(name, item[name]);
  else if (item) query.append("either", item.id);
  else if (get("search").trim()) query.append("search", get("search").trim());
  if (get("namespace")) query.append("either", `${get("namespace")}/`);
  if (get("verdict")) query.append("verdict", get("verdict"));
  if (!$("dns").checked) query.append("dns", 0);
  return String(query);
}

async function fillTable() {
  const query = tableQuery = queryForTable(), rows = await fetchJson("flows", query), text = JSON.stringify(rows);
  const body = $("flows").tBodies[0], item = selected();
  if (query !== tableQuery) return;
  setText($("flows").caption, `Newest flows${!item ? "" : item.edges ? ` from ${item.source} to ${item.destination}` : ` of ${item.id}`}`);
  if (text === tableText) return;
  tableText = text;
  while (body.rows.length > rows.length) body.lastChild.remove();
  rows.forEach(([time, verdict, words], index) => {
    const [node, client, arrow, server, detail] = words.split("\t"), row = body.rows[index] || body.insertRow();
    setAttributes(row, { class: verdict });
    [time.slice(5, 23).replace("T", " "), node, client, arrow === "<" ? "←" : "→", server, verdict.toLowerCase(), detail]
      .forEach((cell, column) => setText(row.cells[column] || row.insertCell(), cell));
  });
}

// This is asked once for each selection, since it costs the API server a few requests.
async function explainSelection(again) {
  const item = selected(), edges = item?.edges && item.verdict !== "FORWARDED" ? item.edges : [];
  const queryOf = edge => String(new URLSearchParams(["source", "destination", "port", "verdict"].map(name => [name, edge[name]])));
  // A line between folded namespaces stands for many pairs of workloads.
  const isChosen = some => [["port", some.port], ["client", some.source], ["server", some.destination]].every(([name, value]) => !get(name) || get(name) === value);
  const choices = edges.filter(isChosen).sort((a, b) => ageOf(a) - ageOf(b));
  const edge = choices.find(some => queryOf(some) === question) || choices[0];
  const query = edge ? queryOf(edge) : "";
  if (query === question && !again) return;
  question = query;
  $("verdict-part").hidden = !edge;
  $("explanation").replaceChildren();
  if (!edge) return;
  const pair = edge.source === item.source && edge.destination === item.destination ? "" : `${edge.source} → ${edge.destination}, `;
  setText($("asked"), `What explain says of ${pair}${edge.port}`);
  add($("explanation"), "p", {}, "Asking…");
  const answer = await fetchJson("explain", query).catch(error => ({ error: error.message }));
  if (query !== question) return;
  $("explanation").replaceChildren();
  showVerdict($("explanation"), answer, edge);
}

// Gives each edge its sums of one to two minutes ago, since a healthy day would hide new trouble.
function addEarlier(map) {
  const keyOf = edge => JSON.stringify([edge.source, edge.destination, edge.port, edge.verdict]), time = Date.parse(map.to);
  if (!snapshots.length || time - snapshots.at(-1).time >= LATELY_MS) {
    const edges = new Map(map.edges.filter(edge => edge.health).map(edge => [keyOf(edge), { ...edge }]));
    snapshots = [...snapshots.filter(some => time - some.time < 2 * LATELY_MS).slice(-1), { time, edges }];
  }
  for (const edge of map.edges) edge.earlier = snapshots[0].edges.get(keyOf(edge));
  return map;
}

async function poll() {
  try {
    if (!hasData || (!get("paused") && !document.hidden)) {
      const map = await fetchJson("map");
      const untold = map.gapCount > map.gaps.length ? [`and ${map.gapCount - map.gaps.length} more such gaps`] : [];
      showAgents(map.agents, [...map.gaps, ...untold]);
      if (!hasData || !get("paused")) {
        hasData = true;
        show(addEarlier(map));
        await fillTable();
      }
    }
  } catch (error) {
    showAgents([], []);
    console.warn(error);
  }
  setTimeout(poll, POLL_MS);
}

live.on = true;
live.onChange = () => {
  setAttributes($("pause"), { "aria-pressed": Boolean(get("paused")) });
  setText($("pause"), get("paused") ? "Resume" : "Pause");
  if (queryForTable() !== tableQuery) fillTable().catch(() => showAgents([], []));
  explainSelection(false);
};
for (const element of document.querySelectorAll(".live")) element.hidden = false;
$("pause").onclick = () => change({ paused: !get("paused") && "1" });
$("again").onclick = () => explainSelection(true);
show();
poll();
