#include "agent/ipam/supply.h"

#include <stdarg.h>
#include <stdio.h>

void prefix_list_add(struct prefix_list *list, const struct ip_prefix *prefix)
{
	if (list->count < SUPPLY_BLOCKS_MAX)
		list->items[list->count++] = *prefix;
}

bool prefix_list_contains(const struct prefix_list *list, const struct ip_addr *addr)
{
	for (size_t i = 0; i < list->count; i++)
		if (prefix_contains(&list->items[i], addr))
			return true;
	return false;
}

void supply_report(struct supply *supply, enum family family, const char *reason,
		   const char *remedy, const char *format, ...)
{
	struct supply_problem *problem = &supply->family[family].problem;
	va_list arguments;

	if (problem->reason)
		return;
	problem->reason = reason;
	problem->remedy = remedy;
	va_start(arguments, format);
	vsnprintf(problem->text, sizeof(problem->text), format, arguments);
	va_end(arguments);
}
