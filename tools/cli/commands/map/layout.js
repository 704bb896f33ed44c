"use strict";
// A layered layout: clients to the left of their servers. A link that spans several columns runs
// in a lane between the cards, and links to one server share their lanes.

const LANE_HEIGHT = 4;
const SWEEPS = 12;

// Returns the cards in an order in which every link runs forward, and marks those that cannot.
// A cycle is cut where traffic enters it, and else where few links would point back.
function orderCards(cards, links) {
  const left = new Set(cards), head = [], tail = [];
  const degree = new Map(cards.map(card => [card, { in: 0, out: 0, entered: false, links: [] }]));
  for (const link of links) {
    degree.get(link.from).out++;
    degree.get(link.to).in++;
    degree.get(link.from).links.push(link);
    degree.get(link.to).links.push(link);
  }
  while (left.size) {
    const rest = [...left];
    const merit = card => degree.get(card).entered * links.length - degree.get(card).in;
    const source = rest.find(card => !degree.get(card).in);
    const sink = !source && rest.find(card => !degree.get(card).out);
    const card = source || sink || rest.reduce((a, b) => merit(b) > merit(a) ? b : a);
    (sink ? tail : head).push(card);
    left.delete(card);
    for (const link of degree.get(card).links) {
      degree.get(link.from).out--;
      degree.get(link.to).in--;
      degree.get(link.to).entered = true;
    }
  }
  const order = head.concat(tail.reverse());
  order.forEach((card, position) => Object.assign(card, { position, before: [], after: [] }));
  for (const link of links) {
    link.backward = link.from.position > link.to.position;
    [link.left, link.right] = link.backward ? [link.to, link.from] : [link.from, link.to];
    link.left.after.push(link.right);
    link.right.before.push(link.left);
  }
  return order;
}

function assignColumns(order, limit) {
  const counts = [];
  const move = (card, column) => {
    counts[card.column]--;
    counts[card.column = column] = (counts[column] || 0) + 1;
  };
  for (const card of order) {
    let column = Math.max(-1, ...card.before.map(other => other.column)) + 1;
    while (counts[column] >= limit) column++;
    counts[card.column = column] = (counts[column] || 0) + 1;
  }
  // A card with more links to its right than to its left shortens them by moving over.
  for (const card of [...order].reverse()) {
    if (card.after.length <= card.before.length) continue;
    let column = Math.min(...card.after.map(other => other.column)) - 1;
    while (column > card.column && counts[column] >= limit) column--;
    move(card, column);
  }
  const used = [...new Set(order.map(card => card.column))].sort((a, b) => a - b);
  for (const card of order) card.column = used.indexOf(card.column);
  return used.map((_, index) => order.filter(card => card.column === index));
}

function addLanes(columns, links) {
  const lanes = new Map();
  for (const column of columns) for (const card of column) Object.assign(card, { before: [], after: [] });
  for (const link of links) {
    link.route = [link.left];
    for (let column = link.left.column + 1; column < link.right.column; column++) {
      const key = [column, link.verdict, link.backward, link.to.position].join();
      if (!lanes.has(key)) {
        lanes.set(key, { column, lane: true, height: LANE_HEIGHT, before: [], after: [] });
        columns[column].push(lanes.get(key));
      }
      link.route.push(lanes.get(key));
    }
    link.route.push(link.right);
    link.route.slice(1).forEach((stop, index) => {
      const previous = link.route[index];
      if (previous.after.includes(stop)) return;
      previous.after.push(stop);
      stop.before.push(previous);
    });
  }
}

// Puts each item as near to its wish as their order and heights allow, by pooling neighbours
// that would overlap.
function settle(column, gap) {
  const pools = [];
  let offset = 0;
  column.forEach((item, index) => {
    const above = column[index - 1];
    if (above) offset += (above.height + item.height) / 2 + (above.lane || item.lane ? gap / 3 : gap);
    item.offset = offset;
    let pool = { sum: item.wish - offset, items: [item] };
    const mean = some => some.sum / some.items.length;
    while (pools.length && mean(pools.at(-1)) > mean(pool)) {
      const last = pools.pop();
      pool = { sum: last.sum + pool.sum, items: last.items.concat(pool.items) };
    }
    pools.push(pool);
  });
  for (const pool of pools) for (const item of pool.items) item.y = pool.sum / pool.items.length + item.offset;
}

function crossings(columns) {
  let count = 0;
  for (const column of columns) {
    const ends = column.flatMap(item => item.after.map(next => next.y).sort((a, b) => a - b));
    for (let i = 0; i < ends.length; i++) for (let j = 0; j < i; j++) count += ends[j] > ends[i];
  }
  return count;
}

function arrange(columns, gap) {
  const centre = (item, others) => others.length ? others.reduce((sum, other) => sum + other.y, 0) / others.length : item.y;
  let best = { count: Infinity };
  for (const column of columns) {
    for (const item of column) item.wish = 0;
    settle(column, gap);
  }
  for (let sweep = 0; sweep < 2 * SWEEPS; sweep++) {
    for (const column of sweep % 2 ? [...columns].reverse() : columns) {
      for (const item of column) item.wish = centre(item, sweep % 2 ? item.after : item.before);
      settle(column.sort((a, b) => a.wish - b.wish), gap);
    }
    const count = crossings(columns);
    if (count < best.count) best = { count, columns: columns.map(column => [...column]) };
  }
  // With the order fixed, straighten the links. The pull to the middle keeps the map compact.
  for (let sweep = 0; sweep < 4 * SWEEPS; sweep++) {
    for (const column of best.columns) {
      for (const item of column) item.wish = 0.85 * centre(item, item.before.concat(item.after));
      settle(column, gap);
    }
  }
}

// Gives each card the x of its left side and the y of its middle, and each link a route.
function layOut(cards, links, sizes) {
  const between = links.filter(link => link.from !== link.to);
  const limit = Math.max(7, Math.ceil(Math.sqrt(cards.length) * 2.4));
  for (const card of cards) card.height = sizes.height;
  const columns = assignColumns(orderCards(cards, between), limit);
  addLanes(columns, between);
  arrange(columns, sizes.rowGap);
  const items = columns.flat();
  for (const item of items) item.x = item.column * (sizes.width + sizes.columnGap);
  const top = items.reduce((y, item) => Math.min(y, item.y - item.height / 2), 0);
  const bottom = items.reduce((y, item) => Math.max(y, item.y + item.height / 2), 0);
  return { top, height: bottom - top, width: columns.length * (sizes.width + sizes.columnGap) - sizes.columnGap };
}
