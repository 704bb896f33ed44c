#include "agent/flow/socket_lb.h"

const struct flow_event *dialled_restore(struct dialled *dialled, const struct flow_event *event,
					 size_t size, struct flow_event *scratch)
{
	struct dialled_slot *slot;

	if (size < sizeof(*event) || event->type > EVENT_END)
		return event;
	slot = &dialled->slots[hash_mix(event->start_ns, event->key.tuple.sport) % DIALLED_SLOTS];
	if (event->type == EVENT_START && size >= sizeof(struct socket_lb_event))
		*slot = (struct dialled_slot){ event->start_ns, event->key.tuple.sport,
					       ((const struct socket_lb_event *)event)->frontend };
	if (slot->start_ns != event->start_ns || slot->source_port != event->key.tuple.sport)
		return event;
	*scratch = *event;
	scratch->flags |= CONN_SERVICE;
	scratch->key.tuple.daddr = slot->frontend.addr;
	scratch->key.tuple.dport = slot->frontend.port;
	return scratch;
}
