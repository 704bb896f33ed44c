#include "lib/policy/evaluate.h"

#include "lib/base/addr.h"

enum match {
	MATCH_NO,
	MATCH_MAYBE, /* it depends on labels or ports that are not known */
	MATCH_YES,
};

struct question {
	const struct connection *connection;
	const struct end *peer;
	struct judgement *judgement;
};

static bool in_pod_range(const struct store *store, const struct policy_settings *settings,
			 const struct ip_addr *addr)
{
	struct ip_prefix alone = prefix_of_addr(addr);

	for (const struct kube_object *object = store_first(store, KUBE_NODE); object;
	     object = store_next(object)) {
		const struct kube_node *node = kube_as_node(object);

		for (size_t i = 0; i < node->pod_cidr_count; i++) {
			if (prefix_contains(&node->pod_cidrs[i], addr))
				return true;
		}
	}
	return settings_cover(settings, &alone);
}

struct end end_at(const struct store *store, const struct policy_settings *settings,
		  const struct ip_addr *addr)
{
	struct end end = { party_at(store, addr), *addr };

	if (!end.party.namespace && !end.party.node)
		end.party.unknown = in_pod_range(store, settings, addr);
	return end;
}

static bool block_holds(const struct question *question, const struct kube_peer *block)
{
	const struct ip_addr *addr = &question->peer->addr;

	if (addr_is_unset(addr)) {
		bool whole = prefix_length(&block->cidr) == 0 && !block->except_count;

		question->judgement->lacked_address |= !whole;
		return whole && prefix_family(&block->cidr) == question->connection->family;
	}
	for (size_t i = 0; i < block->except_count; i++) {
		if (prefix_contains(&block->except[i], addr))
			return false;
	}
	return prefix_contains(&block->cidr, addr);
}

static enum match match_peers(const struct question *question, const struct source *source,
			      const struct kube_rule *rule)
{
	const struct party *party = &question->peer->party;
	enum match match = rule->peer_count ? MATCH_NO : MATCH_YES;

	for (size_t i = 0; i < rule->peer_count; i++) {
		const struct kube_peer *peer = &rule->peers[i];

		if (peer->kind == KUBE_PEER_NETWORK
			    ? block_holds(question, peer)
			    : peer_selects(peer, source->object->namespace, party))
			return MATCH_YES;
		if (peer->kind == KUBE_PEER_PODS && party->unknown)
			match = MATCH_MAYBE;
	}
	return match;
}

static bool pod_names_port(const struct kube_pod *pod, const char *name,
			   const struct connection *connection)
{
	for (size_t i = 0; pod && i < pod->port_count; i++) {
		if (pod->ports[i].name == name && pod->ports[i].port == connection->port &&
		    pod->ports[i].protocol == connection->protocol)
			return true;
	}
	return false;
}

static enum match match_ports(const struct connection *connection, const struct kube_rule *rule)
{
	enum match match = rule->port_count ? MATCH_NO : MATCH_YES;

	for (size_t i = 0; connection->port && i < rule->port_count; i++) {
		const struct kube_rule_port *port = &rule->ports[i];

		if (port->protocol && port->protocol != connection->protocol)
			continue;
		if (port->name[0]
			    ? pod_names_port(connection->to.party.pod, port->name, connection)
			    : port->first <= connection->port && connection->port <= port->last)
			return MATCH_YES;
		if (port->name[0] && connection->to.party.unknown)
			match = MATCH_MAYBE;
	}
	return match;
}

static enum match match_rule(const struct question *question, const struct source *source,
			     const struct kube_rule *rule)
{
	enum match ports, peers;

	if (rule_is_unsupported(rule))
		return rule->action == KUBE_ACCEPT ? MATCH_NO : MATCH_YES;
	ports = match_ports(question->connection, rule);
	if (ports == MATCH_NO)
		return MATCH_NO;
	peers = match_peers(question, source, rule);
	return peers < ports ? peers : ports;
}

/* A rule that might match is taken whichever way lets less through. */
static struct layer_result walk_layer(const struct question *question, enum layer layer)
{
	const struct sources *sources = &question->judgement->sources;
	struct layer_result result = { .outcome = OUTCOME_NOT_SELECTED };

	for (size_t i = 0; i < sources->count; i++) {
		const struct source *source = &sources->items[i];

		if (source->layer != layer)
			continue;
		if (result.outcome == OUTCOME_NOT_SELECTED)
			result.outcome =
				layer == LAYER_NAMESPACE ? OUTCOME_ISOLATED : OUTCOME_NO_MATCH;
		for (size_t j = 0; j < source->rules.count; j++) {
			const struct kube_rule *rule = &source->rules.items[j];
			enum match match = match_rule(question, source, rule);

			if (match == MATCH_NO)
				continue;
			if (rule->action == KUBE_DENY || rule_is_unsupported(rule))
				return (struct layer_result){ OUTCOME_DENY, source, j };
			if (rule->action == KUBE_PASS &&
			    (match == MATCH_YES || layer == LAYER_ADMIN))
				result = (struct layer_result){ OUTCOME_PASS, source, j };
			if (match == MATCH_YES && result.outcome == OUTCOME_PASS)
				return result;
			if (match == MATCH_YES)
				return (struct layer_result){ OUTCOME_ACCEPT, source, j };
		}
	}
	return result;
}

/* Returns whether the layer had the last word. */
static bool consult(const struct question *question, enum layer layer)
{
	struct judgement *judgement = question->judgement;
	enum outcome outcome;

	judgement->layers[layer] = walk_layer(question, layer);
	outcome = judgement->layers[layer].outcome;
	if (outcome == OUTCOME_ACCEPT)
		judgement->verdict = VERDICT_ALLOW;
	else if (outcome == OUTCOME_DENY)
		judgement->verdict = VERDICT_DENY;
	else if (outcome == OUTCOME_ISOLATED)
		judgement->verdict = VERDICT_ISOLATED;
	else
		return false;
	judgement->decider = layer;
	return true;
}

void evaluate(const struct store *store, const struct policy_settings *settings,
	      const struct connection *connection, enum direction direction, struct judgement *out)
{
	const struct end *subject = direction == EGRESS ? &connection->from : &connection->to;
	const struct end *peer = direction == EGRESS ? &connection->to : &connection->from;
	struct question question = { connection, peer, out };

	*out = (struct judgement){ .verdict = VERDICT_ALLOW, .decider = LAYER_COUNT };
	out->enforcement =
		sources_select(store, settings, &subject->party, direction, &out->sources);

	if (consult(&question, LAYER_ADMIN))
		return;
	if (out->enforcement == DRY_RUN && consult(&question, LAYER_BASELINE) &&
	    out->verdict == VERDICT_DENY)
		return;
	if (!consult(&question, LAYER_NAMESPACE))
		consult(&question, LAYER_BASELINE);
	if (out->enforcement != ENFORCED && out->verdict != VERDICT_ALLOW)
		out->verdict = VERDICT_AUDIT;
}
