#include "lib/azure/addr_list.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "lib/base/text.h"

bool addr_list_has(const char *text, const char *addr)
{
	size_t length = strlen(addr);

	for (const char *at = text; length && (at = strstr(at, addr)); at++) {
		if ((at == text || !isdigit((unsigned char)at[-1])) &&
		    !isdigit((unsigned char)at[length]))
			return true;
	}
	return false;
}

bool addr_list_add(struct addr_list *list, const char *addr)
{
	if (!*addr || addr_list_has(list->text, addr) ||
	    strlen(list->text) + 1 + strlen(addr) >= sizeof(list->text))
		return false;
	text_append(list->text, sizeof(list->text), "%s%s", *list->text ? " " : "", addr);
	return true;
}

bool addr_list_next(const char **cursor, char out[ADDR_TEXT_SIZE])
{
	const char *start = *cursor + strspn(*cursor, " ");
	size_t length = strcspn(start, " ");

	snprintf(out, ADDR_TEXT_SIZE, "%.*s", (int)length, start);
	*cursor = start + length;
	return length;
}
