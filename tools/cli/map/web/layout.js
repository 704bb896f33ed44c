// Runs in a worker, after dagre, so that a large map never holds up the page. dagre chooses the
// columns and the order in each. It leaves much room between rows, which is then taken out.

const SWEEPS = 48;
const STRETCH_MAX = 2.2;
const SIMPLEX_CARDS_MAX = 200;

// Puts each item as near to its wish as their order and heights allow, by pooling neighbours
// that would overlap.
function settle(items, gap) {
  const pools = [], mean = pool => pool.sum / pool.items.length;
  let offset = 0;
  items.forEach((item, index) => {
    const above = items[index - 1];
    if (above) offset += (above.height + item.height) / 2 + gap * (item.card && above.card ? 1 : item.card || above.card ? 0.4 : 0.1);
    item.offset = offset;
    let pool = { sum: item.wish - offset, items: [item] };
    while (pools.length && mean(pools.at(-1)) > mean(pool)) {
      const last = pools.pop();
      last.items.push(...pool.items);
      pool = { sum: last.sum + pool.sum, items: last.items };
    }
    pools.push(pool);
  });
  for (const pool of pools) for (const item of pool.items) item.y = mean(pool) + item.offset;
}

// Gives each link its stops: in each column that it crosses, a lane, or the place of its label.
function findColumns(cards, links, labelled) {
  const graph = new dagre.graphlib.Graph({ multigraph: true }), columns = new Map();
  const put = (at, item) => {
    if (!columns.has(at.x)) columns.set(at.x, { order: at.x, items: [] });
    columns.get(at.x).items.push(Object.assign(item, { order: at.y, column: columns.get(at.x), near: [], y: 0 }));
    return item;
  };
  graph.setGraph({ rankdir: "LR", ranker: cards.length > SIMPLEX_CARDS_MAX ? "tight-tree" : "network-simplex" });
  cards.forEach((card, index) => graph.setNode(index, { width: 2, height: 2 }));
  links.forEach((link, index) => graph.setEdge(link.from, link.to, {}, index));
  dagre.layout(graph);

  cards.forEach((card, index) => put(graph.node(index), Object.assign(card, { card: true })));
  const ofCards = new Set(columns.keys());
  links.forEach((link, index) => {
    const points = graph.edge(link.from, link.to, index).points.slice(1, -1).filter(at => labelled || ofCards.has(at.x));
    link.stops = points.map((at, step) => put(at, labelled && !step ? { width: link.width, height: 20 } : { width: 0, height: labelled ? 6 : 2 }));
    [cards[link.from], ...link.stops, cards[link.to]].reduce((previous, stop) => {
      previous.near.push(stop);
      stop.near.push(previous);
      return stop;
    });
  });
  return [...columns.values()].sort((a, b) => a.order - b.order);
}

onmessage = ({ data: { cards, links, sizes, aspect } }) => {
  const columns = findColumns(cards, links, sizes.labelled);
  let x = 0;
  for (const column of columns) {
    column.items.sort((a, b) => a.order - b.order);
    column.x = x;
    column.width = column.items.reduce((most, item) => Math.max(most, item.width), 0);
    x += column.width + sizes.columnGap;
  }
  // This straightens the links. The pull to the middle keeps the map compact.
  for (let sweep = 0; sweep < SWEEPS; sweep++) {
    for (const { items } of columns) {
      for (const item of items) item.wish = 0.93 * item.near.reduce((sum, other) => sum + other.y, 0) / (item.near.length || 1);
      settle(items, sizes.rowGap);
    }
  }
  // A map that is much flatter than the window is spread out.
  const heights = cards.map(card => card.y), height = Math.max(...heights) - Math.min(...heights) + sizes.height;
  const stretch = Math.max(1, Math.min(STRETCH_MAX, 0.8 * aspect * x / height));
  const place = ({ column, y }) => ({ x: column.x, width: column.width, y: y * stretch });
  postMessage({ cards: cards.map(place), links: links.map(link => link.stops.map(place)) });
};
