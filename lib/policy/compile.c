/*
 * The tiers are resolved here, so the dataplane makes the same two lookups however many rules there
 * are. A class gets entries only where it differs from CLASS_ANY, to which the dataplane falls
 * back.
 *
 * All traffic is numbered along one axis: the ports of TCP, UDP and SCTP, the types of ICMP and
 * ICMPv6, and last one point for every other protocol. Each rule that matches the class covers some
 * ranges of the axis. The axis is cut at their ends, each span gets a decision, and the spans
 * become prefixes.
 */
#include "lib/policy/compile.h"

#include <netinet/in.h>
#include <string.h>

#include "lib/policy/forwarded.h"

#define PORTS 65536U
#define OTHER_PROTOCOLS (5 * PORTS)
#define AXIS_END (OTHER_PROTOCOLS + 1)

static const uint8_t protocols[] = { IPPROTO_TCP, IPPROTO_UDP, IPPROTO_SCTP, IPPROTO_ICMP,
				     IPPROTO_ICMPV6 };

/* The first so many of those have ports. */
#define TRANSPORTS 3

/* Whether a rule matches the class. */
enum certainty {
	NO,
	MAYBE, /* it depends on labels or ports that are not known */
	YES,
	ALWAYS, /* whoever the peer is */
};

/* A range of the axis that a rule matches. */
struct clause {
	const struct set_rule *rule;
	uint32_t start, end;
	enum certainty certainty;
};

/* The first rule of each tier to match. */
struct winners {
	const struct set_rule *rule[KUBE_TIER_COUNT];
	const struct set_rule *trial; /* of the namespace tier, if the dry runs were enforced */
	bool may_have_passed;	      /* an Admin Pass came first, and might match */
};

/* A range that no clause divides. It ends where the next one starts. */
struct span {
	uint32_t start;
	struct winners own, any; /* for this class, and for CLASS_ANY */
	uint32_t decision, any_decision;
};

struct compiler {
	const struct rule_set *set;
	uint32_t class_id;
	const struct matches *matches;
	bool unknown_pod;
	enum rule_variant variant;
	ARRAY(, struct clause) clauses;
	ARRAY(, struct span) spans;
	struct rule_entries *out;
};

static enum certainty peer_certainty(const struct compiler *compiler,
				     const struct peer_selector *peers)
{
	if (!peers)
		return ALWAYS;
	if (matches_find(compiler->matches, peers))
		return YES;
	if (compiler->class_id == CLASS_QUARANTINE || (compiler->unknown_pod && peers->has_pods))
		return MAYBE;
	return NO;
}

static void add_ports(struct compiler *compiler, struct clause clause, uint8_t protocol,
		      uint16_t first, uint16_t last)
{
	for (uint32_t i = 0; i < ARRAY_SIZE(protocols); i++) {
		if (protocol ? protocols[i] != protocol : i >= TRANSPORTS)
			continue;
		clause.start = i * PORTS + first;
		clause.end = i * PORTS + last + 1;
		must_push(&compiler->clauses, clause);
	}
}

/* A name means a port of the destination: the pod itself on ingress, the peer on egress. */
static void add_named_port(struct compiler *compiler, struct clause clause,
			   const struct kube_rule_port *port)
{
	const struct rule_set *set = compiler->set;

	for (size_t i = 0; i < set->own_ports.count; i++) {
		const struct kube_pod_port *own = &set->own_ports.items[i];

		if (own->name == port->name && (!port->protocol || port->protocol == own->protocol))
			add_ports(compiler, clause, own->protocol, own->port, own->port);
	}
	if (set->direction == INGRESS)
		return;

	if (clause.certainty == ALWAYS)
		clause.certainty = YES;
	for (size_t i = 0; i < compiler->matches->count; i++) {
		const struct match *match = &compiler->matches->items[i];
		uint8_t protocol = match->value >> 16;

		if (match->selector->key.kind == SELECT_NAMED_PORT &&
		    match->selector->key.name == port->name &&
		    (!port->protocol || port->protocol == protocol))
			add_ports(compiler, clause, protocol, match->value, match->value);
	}
	clause.certainty = MAYBE;
	if (compiler->unknown_pod)
		add_ports(compiler, clause, port->protocol, 0, PORTS - 1);
}

static void add_clauses(struct compiler *compiler, const struct set_rule *rule)
{
	struct clause clause = { rule, 0, AXIS_END, peer_certainty(compiler, rule->peers) };

	if (compiler->class_id == CLASS_HOST)
		clause.certainty = rule_denies_host(rule->rule) ? YES : NO;
	if (compiler->variant != VARIANT_WHOLE && rule->peers &&
	    forwarded_is_world_to(rule->rule)) {
		enum family family =
			compiler->variant == VARIANT_FORWARDED_V4 ? FAMILY_V4 : FAMILY_V6;

		clause.certainty = forwarded_matches(rule->rule, family) ? ALWAYS : NO;
	}
	if (clause.certainty == NO || (clause.certainty == MAYBE && rule->action == KUBE_ACCEPT))
		return;
	if (rule->all_traffic) {
		must_push(&compiler->clauses, clause);
		return;
	}
	for (size_t i = 0; i < rule->rule->port_count; i++) {
		const struct kube_rule_port *port = &rule->rule->ports[i];

		if (compiler->set->omits_filters && port_filters_queries(port))
			continue;
		if (port->name[0])
			add_named_port(compiler, clause, port);
		else
			add_ports(compiler, clause, port->protocol, port->first, port->last);
	}
}

static int span_compare(const void *left, const void *right)
{
	return ORDER(((const struct span *)left)->start, ((const struct span *)right)->start);
}

static struct span *span_at(const struct compiler *compiler, uint32_t start)
{
	return bsearch(&(struct span){ .start = start }, compiler->spans.items,
		       compiler->spans.count, sizeof(struct span), span_compare);
}

static void cut_at(uint64_t *cuts, uint32_t point)
{
	cuts[point / 64] |= 1ULL << point % 64;
}

/* A bitmap puts the cuts in order, however many clauses repeat them. The last span is the end. */
static void cut_spans(struct compiler *compiler)
{
	uint64_t cuts[AXIS_END / 64 + 1] = {};

	for (uint32_t start = 0; start <= OTHER_PROTOCOLS; start += PORTS)
		cut_at(cuts, start);
	cut_at(cuts, AXIS_END);
	for (size_t i = 0; i < compiler->clauses.count; i++) {
		cut_at(cuts, compiler->clauses.items[i].start);
		cut_at(cuts, compiler->clauses.items[i].end);
	}
	for (uint32_t i = 0; i < ARRAY_SIZE(cuts); i++) {
		for (uint64_t word = cuts[i]; word; word &= word - 1)
			must_push(&compiler->spans, { .start = 64 * i + __builtin_ctzll(word) });
	}
}

/* In the namespace tier, a deny beats an earlier accept. */
static void offer_in_namespace_tier(const struct set_rule **winner, const struct set_rule *rule)
{
	if (!*winner || (rule->action == KUBE_DENY && (*winner)->action != KUBE_DENY))
		*winner = rule;
}

/* A rule that might match counts only if that lets less through. */
static void offer(struct winners *winners, const struct clause *clause)
{
	const struct set_rule *rule = clause->rule;

	if (clause->certainty == MAYBE && rule->action == KUBE_ACCEPT)
		return;
	if (rule->tier == KUBE_TIER_NAMESPACE) {
		offer_in_namespace_tier(&winners->trial, rule);
		if (!rule->dry_run)
			offer_in_namespace_tier(&winners->rule[rule->tier], rule);
		return;
	}
	if (winners->rule[rule->tier])
		return;
	if (clause->certainty != MAYBE || rule->action == KUBE_DENY)
		winners->rule[rule->tier] = rule;
	else if (rule->action == KUBE_PASS && rule->tier == KUBE_TIER_ADMIN)
		winners->may_have_passed = true;
}

static bool passes(uint32_t decision)
{
	return DECISION_VERDICT(decision) <= VERDICT_AUDIT;
}

/* `rule` and `isolation` are those of the namespace tier. */
static uint32_t enforce(const struct set_rule *rule, uint32_t isolation,
			const struct set_rule *baseline)
{
	if (!rule && isolation)
		return DECISION(VERDICT_ISOLATED, isolation);
	rule = rule ?: baseline;
	if (!rule || rule->action == KUBE_PASS)
		return DECISION(VERDICT_ALLOW, 0);
	return DECISION(rule->action == KUBE_DENY ? VERDICT_DENY : VERDICT_ALLOW, rule->decision);
}

/* A dry run never changes what is dropped. It reports what else it would drop. */
static uint32_t decide_below_admin(const struct rule_set *set, const struct winners *winners)
{
	const struct set_rule *baseline = winners->rule[KUBE_TIER_BASELINE];
	uint32_t decision = enforce(winners->rule[KUBE_TIER_NAMESPACE], set->isolation, baseline);

	if (set->enforcement == ENFORCED || (set->enforcement == DRY_RUN && !passes(decision)))
		return decision;
	if (set->enforcement == DRY_RUN)
		decision = enforce(winners->trial, set->trial_isolation, baseline);
	return passes(decision) ? decision : DECISION(VERDICT_AUDIT, DECISION_RULE(decision));
}

static uint32_t decide(const struct rule_set *set, const struct winners *winners)
{
	const struct set_rule *admin = winners->rule[KUBE_TIER_ADMIN];

	if (admin && admin->action == KUBE_DENY)
		return DECISION(VERDICT_DENY, admin->decision);
	if (admin && admin->action == KUBE_ACCEPT && !winners->may_have_passed)
		return DECISION(VERDICT_ALLOW, admin->decision);
	return decide_below_admin(set, winners);
}

/* Nothing isolates a pod from its own node, and without an entry the node is let in. */
static uint32_t decide_for_host(const struct rule_set *set, const struct winners *winners)
{
	const struct set_rule *enforced = winners->rule[KUBE_TIER_NAMESPACE];

	if (enforced && set->enforcement != AUDITED)
		return DECISION(VERDICT_DENY, enforced->decision);
	return winners->trial ? DECISION(VERDICT_AUDIT, winners->trial->decision)
			      : DECISION(VERDICT_ALLOW, 0);
}

static void decide_spans(struct compiler *compiler)
{
	__auto_type judge = compiler->class_id == CLASS_HOST ? decide_for_host : decide;

	for (size_t i = 0; i < compiler->clauses.count; i++) {
		const struct clause *clause = &compiler->clauses.items[i];

		for (struct span *span = span_at(compiler, clause->start);
		     span->start < clause->end; span++) {
			offer(&span->own, clause);
			if (clause->certainty == ALWAYS)
				offer(&span->any, clause);
		}
	}
	for (size_t i = 0; i < compiler->spans.count; i++) {
		struct span *span = &compiler->spans.items[i];

		span->decision = judge(compiler->set, &span->own);
		span->any_decision = judge(compiler->set, &span->any);
	}
}

static void emit(struct compiler *compiler, uint32_t bits, uint8_t protocol, uint16_t port,
		 uint32_t decision)
{
	struct rule_key key = {
		.bits = bits,
		.variant = compiler->variant,
		.proto = protocol,
		.port = { port >> 8, port & 0xff },
	};

	must_push(compiler->out, { key, decision });
}

/* Covers a range of ports with the fewest prefixes. */
static void emit_range(struct compiler *compiler, uint32_t start, uint32_t end, uint32_t decision)
{
	while (start < end) {
		uint32_t free_bits = __builtin_ctz(start | PORTS);

		while (start + (1U << free_bits) > end)
			free_bits--;
		emit(compiler, RULE_BITS_PORT - free_bits, protocols[start / PORTS], start % PORTS,
		     decision);
		start += 1U << free_bits;
	}
}

/* Without an entry, a span gets *fallback from a shorter key, or else the decision of CLASS_ANY. */
static bool needs_entry(const struct span *span, const uint32_t *fallback)
{
	return span->decision != (fallback ? *fallback : span->any_decision);
}

/* The widest span decides the entry for the whole protocol, and the others are its exceptions. */
static void emit_protocol(struct compiler *compiler, uint32_t index, const uint32_t *fallback)
{
	const struct span *first = span_at(compiler, index * PORTS);
	const struct span *end = span_at(compiler, (index + 1) * PORTS);
	const struct span *widest = first;
	bool whole;

	for (const struct span *span = first; span < end; span++) {
		if (span[1].start - span->start > widest[1].start - widest->start)
			widest = span;
	}
	whole = needs_entry(widest, fallback);
	if (whole)
		fallback = &widest->decision;

	for (const struct span *span = first, *next; span < end; span = next) {
		next = span + 1;
		if (!needs_entry(span, fallback))
			continue;
		while (next < end && next->decision == span->decision)
			next++;
		emit_range(compiler, span->start, next->start, span->decision);
	}
	if (whole)
		emit(compiler, RULE_BITS_PROTO, protocols[index], 0, widest->decision);
}

/*
 * A fragment without ports passes if any port would. It is useless without the first fragment,
 * which is judged by its own.
 */
static struct span fragment_span(const struct compiler *compiler, const struct span *other)
{
	struct span fragment = *other;

	for (const struct span *span = compiler->spans.items; span < other; span++) {
		if (!passes(fragment.decision) && passes(span->decision))
			fragment.decision = span->decision;
		if (!passes(fragment.any_decision) && passes(span->any_decision))
			fragment.any_decision = span->any_decision;
	}
	return fragment;
}

static void emit_entries(struct compiler *compiler)
{
	const struct span *other = span_at(compiler, OTHER_PROTOCOLS);
	bool whole = compiler->class_id == CLASS_ANY || needs_entry(other, NULL);
	const uint32_t *fallback = whole ? &other->decision : NULL;
	struct span fragment = fragment_span(compiler, other);

	for (uint32_t i = 0; i < ARRAY_SIZE(protocols); i++)
		emit_protocol(compiler, i, fallback);
	if (needs_entry(&fragment, fallback))
		emit(compiler, RULE_BITS_PROTO, RULE_PROTO_FRAGMENT, 0, fragment.decision);
	if (whole)
		emit(compiler, RULE_BITS_CLASS, 0, 0, other->decision);
}

static void compile_variant(struct compiler compiler, enum rule_variant variant)
{
	compiler.variant = variant;
	for (size_t i = 0; i < compiler.set->rules.count; i++)
		add_clauses(&compiler, &compiler.set->rules.items[i]);
	cut_spans(&compiler);
	decide_spans(&compiler);
	emit_entries(&compiler);
	free(compiler.clauses.items);
	free(compiler.spans.items);
}

void rule_set_compile(const struct rule_set *set, uint32_t class_id, const struct matches *matches,
		      struct rule_entries *out)
{
	struct compiler compiler = { set, class_id, matches, class_id == CLASS_QUARANTINE,
				     .out = out };
	bool may_differ =
		class_id == CLASS_ANY || class_id == CLASS_QUARANTINE || class_id == CLASS_HOST;

	for (size_t i = 0; i < matches->count; i++) {
		const struct peer_selector *selector = matches->items[i].selector;

		if (rule_set_uses(set, selector)) {
			may_differ = true;
			compiler.unknown_pod |= selector->key.kind == SELECT_UNKNOWN_POD;
		}
	}
	if (!may_differ)
		return;

	compile_variant(compiler, VARIANT_WHOLE);
	if (set->tells_forwarded && class_id != CLASS_HOST) {
		compile_variant(compiler, VARIANT_FORWARDED_V4);
		compile_variant(compiler, VARIANT_FORWARDED_V6);
	}
}

int rule_entry_compare(const void *left, const void *right)
{
	const struct rule_key *a = left, *b = right;

	if (a->peer_class != b->peer_class)
		return ORDER(a->peer_class, b->peer_class);
	return ORDER(b->bits, a->bits) ?: memcmp(a, b, sizeof(*a));
}

void rule_entries_of_class(const struct rule_entries *sorted, uint32_t class_id,
			   struct rule_entries *out)
{
	size_t low = 0, high = sorted->count;

	while (low < high) {
		size_t middle = (low + high) / 2;

		if (sorted->items[middle].key.peer_class < class_id)
			low = middle + 1;
		else
			high = middle;
	}
	for (; low < sorted->count && sorted->items[low].key.peer_class == class_id; low++)
		must_push(out, sorted->items[low]);
}
