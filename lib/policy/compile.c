/*
 * Compiles one cell: a pure function of a set and a class. The tiers are resolved here, so the
 * dataplane makes the same two lookups however many rules there are. A class's cell holds only
 * what differs from the cell of CLASS_ANY, to which the dataplane falls back.
 *
 * Traffic is laid out on a line: the ports of TCP, UDP and SCTP, then one point for all the rest.
 */
#include <netinet/in.h>
#include <string.h>

#include "agent/policy/state.h"

#define PORTS 65536U
#define OTHER_PROTOCOLS (3 * PORTS)
#define LINE_END (OTHER_PROTOCOLS + 1)

static const uint8_t protocols[] = { IPPROTO_TCP, IPPROTO_UDP, IPPROTO_SCTP };

enum certainty {
	NO,
	MAYBE, /* for all that we know of the peer */
	YES,
	ALWAYS, /* whoever the peer is */
};

/* A stretch of the line that a rule matches. */
struct clause {
	const struct set_rule *rule;
	uint32_t start, end;
	enum certainty certainty;
};

/* The first rule of each layer to match. */
struct winners {
	const struct set_rule *rule[LAYER_COUNT];
	bool may_have_passed; /* an Admin Pass came first, and might match */
};

/* A stretch that no clause divides. It ends where the next one starts. */
struct span {
	uint32_t start;
	struct winners own, any;
	uint32_t decision, any_decision;
};

struct compiler {
	const struct rule_set *set;
	const struct peer_class *class;
	bool unknown;
	VECTOR(, struct clause) clauses;
	VECTOR(, struct span) spans;
	struct entries *out;
};

static enum certainty peer_certainty(const struct compiler *compiler, const struct atom *peers)
{
	const struct peer_class *class = compiler->class;

	if (!peers)
		return ALWAYS;
	if (answers_include(class->answers, class->count, peers))
		return YES;
	if (class->id == CLASS_QUARANTINE || (compiler->unknown && peers->has_pods))
		return MAYBE;
	return NO;
}

static void add_ports(struct compiler *compiler, struct clause clause, uint8_t protocol,
		      uint16_t first, uint16_t last)
{
	for (uint32_t i = 0; i < ARRAY_SIZE(protocols); i++) {
		if (protocol && protocols[i] != protocol)
			continue;
		clause.start = i * PORTS + first;
		clause.end = i * PORTS + last + 1;
		vector_push(&compiler->clauses, clause);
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
	for (size_t i = 0; i < compiler->class->count; i++) {
		const struct answer *answer = &compiler->class->answers[i];
		uint8_t protocol = answer->value >> 16;

		if (answer->atom->key.kind == ATOM_PORT && answer->atom->key.name == port->name &&
		    (!port->protocol || port->protocol == protocol))
			add_ports(compiler, clause, protocol, answer->value, answer->value);
	}
	clause.certainty = MAYBE;
	if (compiler->unknown)
		add_ports(compiler, clause, port->protocol, 0, PORTS - 1);
}

static void add_clauses(struct compiler *compiler, const struct set_rule *rule)
{
	struct clause clause = { rule, 0, LINE_END, peer_certainty(compiler, rule->peers) };

	if (clause.certainty == NO)
		return;
	if (rule->all_traffic) {
		vector_push(&compiler->clauses, clause);
		return;
	}
	for (size_t i = 0; i < rule->rule->port_count; i++) {
		const struct kube_rule_port *port = &rule->rule->ports[i];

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

/* The last span only marks the end. */
static void cut_spans(struct compiler *compiler)
{
	for (uint32_t start = 0; start <= OTHER_PROTOCOLS; start += PORTS)
		vector_push(&compiler->spans, { .start = start });
	vector_push(&compiler->spans, { .start = LINE_END });
	for (size_t i = 0; i < compiler->clauses.count; i++) {
		vector_push(&compiler->spans, { .start = compiler->clauses.items[i].start });
		vector_push(&compiler->spans, { .start = compiler->clauses.items[i].end });
	}
	vector_sort_unique(&compiler->spans, span_compare);
}

/* A rule that might match is taken whichever way lets less through. */
static void offer(struct winners *winners, const struct clause *clause)
{
	const struct set_rule *rule = clause->rule;

	if (winners->rule[rule->layer])
		return;
	if (clause->certainty != MAYBE || rule->action == KUBE_DENY)
		winners->rule[rule->layer] = rule;
	else if (rule->action == KUBE_PASS && rule->layer == LAYER_ADMIN)
		winners->may_have_passed = true;
}

static uint32_t decide_below_admin(const struct rule_set *set, const struct winners *winners)
{
	const struct set_rule *allowing = winners->rule[LAYER_NAMESPACE];
	const struct set_rule *baseline = winners->rule[LAYER_BASELINE];
	bool baseline_denies = baseline && baseline->action == KUBE_DENY;

	if (set->enforcement == DRY_RUN && baseline_denies)
		return DECISION(VERDICT_DENY, baseline->decision);
	if (allowing)
		return DECISION(VERDICT_ALLOW, allowing->decision);
	if (set->isolation)
		return DECISION(set->enforcement == ENFORCED ? VERDICT_ISOLATED : VERDICT_AUDIT,
				set->isolation);
	if (baseline_denies)
		return DECISION(set->enforcement == AUDITED ? VERDICT_AUDIT : VERDICT_DENY,
				baseline->decision);
	if (baseline && baseline->action == KUBE_ACCEPT)
		return DECISION(VERDICT_ALLOW, baseline->decision);
	return DECISION(VERDICT_ALLOW, 0);
}

static uint32_t decide(const struct rule_set *set, const struct winners *winners)
{
	const struct set_rule *admin = winners->rule[LAYER_ADMIN];

	if (admin && admin->action == KUBE_DENY)
		return DECISION(VERDICT_DENY, admin->decision);
	if (admin && admin->action == KUBE_ACCEPT && !winners->may_have_passed)
		return DECISION(VERDICT_ALLOW, admin->decision);
	return decide_below_admin(set, winners);
}

static void decide_spans(struct compiler *compiler)
{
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

		span->decision = decide(compiler->set, &span->own);
		span->any_decision = decide(compiler->set, &span->any);
	}
}

static void emit(struct compiler *compiler, uint32_t bits, uint8_t protocol, uint16_t port,
		 uint32_t decision)
{
	struct rule_key key = {
		.bits = bits,
		.set = compiler->set->id,
		.peer_class = compiler->class->id,
		.proto = protocol,
		.port = { port >> 8, port & 0xff },
	};

	vector_push(compiler->out, { key, decision });
}

/* As the fewest aligned blocks. */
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

/* What a lookup gives where there is no longer entry: *fallback, or without one CLASS_ANY's. */
static bool needs_entry(const struct span *span, const uint32_t *fallback)
{
	return span->decision != (fallback ? *fallback : span->any_decision);
}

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

static bool passes(uint32_t decision)
{
	return DECISION_VERDICT(decision) <= VERDICT_AUDIT;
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

static void emit_cell(struct compiler *compiler)
{
	const struct span *other = span_at(compiler, OTHER_PROTOCOLS);
	bool whole = compiler->class->id == CLASS_ANY || needs_entry(other, NULL);
	const uint32_t *fallback = whole ? &other->decision : NULL;
	struct span fragment = fragment_span(compiler, other);

	for (uint32_t i = 0; i < ARRAY_SIZE(protocols); i++)
		emit_protocol(compiler, i, fallback);
	if (needs_entry(&fragment, fallback))
		emit(compiler, RULE_BITS_PROTO, RULE_PROTO_FRAGMENT, 0, fragment.decision);
	if (whole)
		emit(compiler, RULE_BITS_CLASS, 0, 0, other->decision);
}

int entry_compare(const void *left, const void *right)
{
	const struct rule_key *a = left, *b = right;

	if (a->set != b->set)
		return ORDER(a->set, b->set);
	if (a->peer_class != b->peer_class)
		return ORDER(a->peer_class, b->peer_class);
	return ORDER(b->bits, a->bits) ?: memcmp(a, b, sizeof(*a));
}

/* Copies the cell of the class that these addresses had under the previous agent. */
static void copy_old_cell(const struct rule_set *set, const struct peer_class *class,
			  struct entries *out)
{
	uint32_t old_class = class->id <= CLASS_QUARANTINE ? class->id : CLASS_ANY;
	size_t low = 0, high = set->old_cells.count;

	for (size_t i = 0; i < class->count; i++) {
		if (class->answers[i].atom->key.kind == ATOM_INHERITED)
			old_class = class->answers[i].value;
	}
	if (old_class == CLASS_ANY && class->id != CLASS_ANY)
		return;

	while (low < high) {
		size_t middle = (low + high) / 2;

		if (set->old_cells.items[middle].key.peer_class < old_class)
			low = middle + 1;
		else
			high = middle;
	}
	for (; low < set->old_cells.count; low++) {
		struct entry entry = set->old_cells.items[low];

		if (entry.key.peer_class != old_class)
			break;
		entry.key.peer_class = class->id;
		vector_push(out, entry);
	}
}

static void compile_rules(const struct rule_set *set, const struct peer_class *class,
			  struct entries *out)
{
	struct compiler compiler = { set, class, class->id == CLASS_QUARANTINE, .out = out };
	bool matters = class->id <= CLASS_QUARANTINE;

	for (size_t i = 0; i < class->count; i++) {
		const struct atom *atom = class->answers[i].atom;

		if (set_asks(set, atom)) {
			matters = true;
			compiler.unknown |= atom->key.kind == ATOM_UNKNOWN;
		}
	}
	if (!matters)
		return;

	for (size_t i = 0; i < set->rules.count; i++)
		add_clauses(&compiler, &set->rules.items[i]);
	cut_spans(&compiler);
	decide_spans(&compiler);
	emit_cell(&compiler);
	free(compiler.clauses.items);
	free(compiler.spans.items);
}

void cell_compile(const struct rule_set *set, const struct peer_class *class, struct entries *out)
{
	out->count = 0;
	if (set->inherited) {
		copy_old_cell(set, class, out);
	} else if (!set->original) {
		compile_rules(set, class, out);
	} else {
		compile_rules(set->original, class->previous ?: class, out);
		for (size_t i = 0; i < out->count; i++) {
			out->items[i].key.set = set->id;
			out->items[i].key.peer_class = class->id;
		}
	}
}
