/* A set of IPv4 addresses as an annotation holds it: text, with a space between them. */
#pragma once

#include "lib/base/addr.h"

/* It has room for twice the addresses that a NIC can have. */
struct addr_list {
	char text[512 * sizeof("255.255.255.255")];
};

/* Whether any text, such as a list or an error message, has this whole address. Never for "". */
bool addr_list_has(const char *text, const char *addr);

/* Returns false, and does nothing, if it is there already, is "", or does not fit. */
bool addr_list_add(struct addr_list *list, const char *addr);

/* Copies the next address and moves the cursor past it. Returns false at the end. */
bool addr_list_next(const char **cursor, char out[ADDR_TEXT_SIZE]);
