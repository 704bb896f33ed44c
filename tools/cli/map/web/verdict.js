// Shows explain's answer for a denied link, and writes the smallest policy that would allow it.

const OUTCOMES = {
  NotSelected: "no policy selects the pod", NoMatch: "no rule matches in", Accept: "allowed by",
  Deny: "denied by", Pass: "passed on by", Isolated: "isolated, and not allowed, by",
};
const SIDES = {
  egress: { subject: "source", peer: "destination", word: "to", type: "Egress" },
  ingress: { subject: "destination", peer: "source", word: "from", type: "Ingress" },
};

const policyName = policy => `${policy.namespace ? `${policy.namespace}/` : ""}${policy.name}`;
const inNamespace = name => ({ matchLabels: { "kubernetes.io/metadata.name": name } });

// Any text that YAML could read as something else is quoted.
function toYaml(value, indent = "") {
  const isPlain = text => /^[a-z][\w./-]*$/i.test(text) && !/^(y|n|yes|no|on|off|true|false|null)$/i.test(text);
  if (typeof value !== "object") return isPlain(value) ? value : JSON.stringify(value);
  if (Array.isArray(value)) return value.map(item => `\n${indent}- ${toYaml(item, `${indent}  `).trimStart()}`).join("");
  return Object.entries(value).filter(([, item]) => item !== undefined && (typeof item !== "object" || Object.keys(item).length))
    .map(([key, item]) => `\n${indent}${toYaml(key)}:${typeof item === "object" ? "" : " "}${toYaml(item, Array.isArray(item) ? indent : `${indent}  `)}`).join("");
}

// Only those of the workload's pods that are isolated already. The pod meets both selectors, so a
// term says nothing new about a label whose value the workload's selector fixes.
function isolatedPods({ matchLabels = {}, matchExpressions = [] }, isolation) {
  const more = isolation.matchExpressions.filter(term => !Object.hasOwn(matchLabels, term.key));
  return { matchLabels, matchExpressions: [...matchExpressions, ...more] };
}

// Returns the policy for one side, or in a sentence why there can be none. A pod that a
// NetworkPolicy does not isolate yet would lose all its other traffic to one, so a rule of the
// Baseline tier is answered in that tier, and a dry run with a dry run.
function policyFor(answer, direction, path) {
  const side = path[direction], holder = direction === "egress" ? path.destination : answer.explain.source;
  const { word, type } = SIDES[direction], subject = answer[SIDES[direction].subject], peer = answer[SIDES[direction].peer];
  const { protocol, port } = answer.explain, denial = side.tiers.find(tier => tier.outcome === "Deny"), denier = denial?.policies[0];
  const cidr = `${peer.address}/${peer.address.includes(":") ? 128 : 32}`, unnamed = [subject, peer].find(end => end.namespace && !end.selector);
  if (denial && !(denial.tier === "Baseline" && denier.priority > 0 && (peer.namespace || word === "to"))) {
    return `A rule of ${policyName(denier)} denies this, and an added policy cannot override it. Change that rule.`;
  }
  if (!denial && !side.isolation) return "The agent does not say which pods are isolated. Upgrade it.";
  if (!denial && side.isolation.dryRun && side.isolation.kind !== "NetworkPolicy") {
    return `Only the dry run of a ${side.isolation.kind} isolates the pod, and a NetworkPolicy could do so in earnest. Add the rule to that policy.`;
  }
  if (!port) return `A policy's rule cannot name ${protocol}. Only a rule without ports allows it.`;
  if (!subject.namespace) return `The pod at ${subject.address} is not known.`;
  // A rule for a pod's address would admit whichever pod gets that address next.
  if (!peer.namespace && holder.pod && !holder.hostNetwork) return `${peer.address} is the pod ${holder.pod}, which the node did not know yet.`;
  if (!peer.namespace && holder.unknownPod) return `${peer.address} is a pod's address, but no pod is known to hold it.`;
  if (unnamed) return `No lasting label tells ${unnamed.name} from ${unnamed.rival || "other pods"}. Give it one.`;

  // Applying a policy replaces any other of its name.
  const words = [subject.name, word, peer.namespace !== subject.namespace && peer.namespace, peer.name || peer.address, port, protocol !== "TCP" && protocol];
  const name = words.filter(Boolean).join("-").toLowerCase().replace(/[^a-z0-9]+/g, "-");
  const pods = end => ({ namespaceSelector: inNamespace(end.namespace), podSelector: end.selector });
  if (denial) {
    const rule = {
      action: "Accept", [word]: [peer.namespace ? { pods: pods(peer) } : { networks: [cidr] }],
      protocols: [{ [protocol.toLowerCase()]: { destinationPort: { number: port } } }],
    };
    return {
      apiVersion: "policy.networking.k8s.io/v1alpha2", kind: "ClusterNetworkPolicy", metadata: { name: `${subject.namespace}.${name}` },
      spec: { tier: "Baseline", priority: denier.priority - 1, subject: { pods: pods(subject) }, [direction]: [rule] },
    };
  }
  const annotations = side.isolation.dryRun ? { "weft.io/audit": "true" } : undefined;
  const other = !peer.namespace ? { ipBlock: { cidr } } : peer.namespace === subject.namespace ? { podSelector: peer.selector } : pods(peer);
  return {
    apiVersion: "networking.k8s.io/v1", kind: "NetworkPolicy", metadata: { name, namespace: subject.namespace, annotations },
    spec: { podSelector: isolatedPods(subject.selector, side.isolation), policyTypes: [type], [direction]: [{ [word]: [other], ports: [{ port, protocol }] }] },
  };
}

function showPolicies(parent, answer, path) {
  const results = Object.keys(SIDES).filter(direction => path[direction].verdict !== "FORWARDED")
    .map(direction => policyFor(answer, direction, path));
  const obstacle = path.reason && !path.reason.startsWith("POLICY_") ? `No policy lifts ${path.reason}.` : results.find(result => typeof result === "string");
  if (!results.length) return;
  const heading = add(parent, "h3", {}, "Smallest policy that allows it");
  if (obstacle) return add(parent, "p", { id: "obstacle" }, obstacle);
  const text = results.map(policy => `${toYaml(policy).trimStart()}\n`).join("---\n"), copy = add(heading, "button", { id: "copy" }, "Copy");
  add(parent, "pre", { id: "policy", tabindex: 0 }, text);
  copy.onclick = () => navigator.clipboard.writeText(text).then(() => setText(copy, "Copied"), () => getSelection().selectAllChildren($("policy")));
  if (answer.source.guessed || answer.destination.guessed) {
    add(parent, "p", {}, "The workloads could not be read, so the selectors are guessed from pods' labels and may match others.");
  }
  const outside = [answer.source, answer.destination].find(end => !end.namespace);
  if (outside) add(parent, "p", {}, `It allows only ${outside.address}, the address in the newest flow. A name or a group may have others.`);
  if (results.some(policy => policy.metadata.annotations)) add(parent, "p", {}, "It is a dry run, like what denies this now. Remove its annotation when you enforce that.");
}

function showVerdict(parent, answer, edge) {
  if (answer.error) return add(parent, "p", { id: "obstacle" }, `No answer: ${answer.error}`);
  const { explain } = answer, path = explain.paths.find(some => some.verdict !== "FORWARDED") || explain.paths[0];
  const verdict = explain.reason ? "DROPPED" : explain.audit ? "AUDIT" : "FORWARDED";
  const allowed = !edge.reason || edge.reason.startsWith("POLICY_") ? "FORWARDED: policy allows this now" : `Policy allows the port. The drops were for ${edge.reason}.`;
  add(parent, "p", { id: "answer", class: verdict }, explain.reason ? `DROPPED: ${explain.reason}` : explain.audit ? "FORWARDED, but only because of a dry run" : allowed);
  for (const direction of path ? Object.keys(SIDES) : []) {
    const side = path[direction], list = add(parent, "dl", { class: "side" });
    add(list, "dt", {}, SIDES[direction].type);
    add(list, "dd", { class: side.verdict }, [side.verdict.toLowerCase(), side.exempt].filter(Boolean).join(", "));
    for (const tier of side.tiers.filter(some => some.policies.length)) {
      add(list, "dt", {}, tier.tier);
      add(list, "dd", {}, `${OUTCOMES[tier.outcome] || "not reached:"} ${tier.policies.map(policyName).join(", ")}`);
    }
  }
  for (const note of explain.notes) add(parent, "p", {}, note);
  if (path) showPolicies(parent, answer, path);
}
