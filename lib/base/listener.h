/* A list of callbacks that hear when something has changed. NULL is an empty list. */
#pragma once

/* The caller owns it, and keeps it alive for as long as the list can be notified. */
struct listener {
	void (*changed)(void *context);
	void *context;
	struct listener *next;
};

static inline void listeners_add(struct listener **list, struct listener *listener)
{
	listener->next = *list;
	*list = listener;
}

static inline void listeners_notify(const struct listener *list)
{
	for (; list; list = list->next)
		list->changed(list->context);
}
