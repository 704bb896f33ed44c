/* The queues of tickets that put each sender's flows in order of age. See weft/eviction.h. */
#pragma once

#include "bpf/base/maps.h"

WEFT_INLINE struct conn_queue *queue_get(__u32 number)
{
	return bpf_map_lookup_elem(&weft_queues, &number);
}

WEFT_INLINE struct conn_key *ticket_slot(struct ticket_page *page, __u32 ticket)
{
	__u64 slot = ticket % PAGE_TICKETS;

	barrier_var(slot);
	if (!page || slot >= PAGE_TICKETS)
		return NULL;
	barrier_var(page);
	return &page->keys[slot];
}

WEFT_INLINE bool ticket_read(struct conn_key *out, __u32 queue, __u32 ticket)
{
	struct ticket_page_key page = { queue, ticket / PAGE_TICKETS };
	const struct conn_key *slot =
		ticket_slot(bpf_map_lookup_elem(&weft_tickets, &page), ticket);

	if (slot)
		*out = *slot;
	return slot;
}

/*
 * Gives a flow a ticket at the tail of the queue where it now belongs. A flow whose ticket is lost,
 * to a race or for lack of memory, cannot be evicted, but the agent's sweep still expires it.
 */
STAGE weft_queue_push(const struct conn_key *key, struct conn_value *forward)
{
	struct ticket_page_key where;
	struct ticket_page *page;
	struct conn_queue *queue;
	struct conn_key *slot;
	__u32 ticket;

	if (!key || !forward)
		return 0;
	where.queue =
		forward->state & STATE_ESTABLISHED ? QUEUE_ESTABLISHED : forward->owner.sender;
	queue = queue_get(where.queue);
	if (!queue)
		return 0;
	bpf_spin_lock(&queue->lock);
	ticket = queue->tail++;
	bpf_spin_unlock(&queue->lock);
	forward->forward.queue = where.queue;
	forward->forward.ticket = ticket;

	where.page = ticket / PAGE_TICKETS;
	page = bpf_map_lookup_elem(&weft_tickets, &where);
	if (!page) {
		bpf_map_update_elem(&weft_tickets, &where, &zeroes.page, BPF_NOEXIST);
		page = bpf_map_lookup_elem(&weft_tickets, &where);
	}
	slot = ticket_slot(page, ticket);
	if (slot)
		*slot = *key;
	return 0;
}

/* Takes the oldest ticket. False if there is none. */
WEFT_INLINE bool queue_pop(__u32 number, __u32 *ticket)
{
	struct conn_queue *queue = queue_get(number);
	struct ticket_page_key spent;
	bool any;

	if (!queue)
		return false;
	bpf_spin_lock(&queue->lock);
	*ticket = queue->head;
	any = queue->head != queue->tail;
	queue->head += any;
	bpf_spin_unlock(&queue->lock);

	if (any && *ticket % PAGE_TICKETS == 0) {
		spent = (struct ticket_page_key){ number, (*ticket - 1) / PAGE_TICKETS };
		bpf_map_delete_elem(&weft_tickets, &spent);
	}
	return any;
}
