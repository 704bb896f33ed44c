#include "agent/ipam/freed.h"

#include <errno.h>
#include <string.h>

#include "lib/base/file.h"
#include "lib/base/json.h"

#define FILE_SIZE_MAX (1 << 20)

int freed_load(struct pool *pool, const char *path)
{
	AUTO(cJSON_Delete) cJSON *json = NULL;
	AUTO(free) char *text = NULL;
	const cJSON *item;
	size_t size;
	int err = file_read(path, FILE_SIZE_MAX, &text, &size);

	if (err)
		return err;
	if (json_parse(&json, text, size, NULL) || json_number(json, "version", 0) != FREED_VERSION)
		return -EBADMSG;
	cJSON_ArrayForEach(item, json_get(json, "freed")) {
		struct ip_addr addr;

		if (!addr_parse(json_string(item, "", ""), &addr) && !pool_take(pool, &addr))
			pool_release(pool, &addr);
	}
	return 0;
}

int freed_save(const struct pool *pool, const char *path)
{
	AUTO(cJSON_Delete) cJSON *json = cJSON_CreateObject();
	AUTO(free) char *text = NULL;
	const struct ip_addr *addr = NULL;
	cJSON *list = NULL;
	size_t left = 0;

	if (cJSON_AddNumberToObject(json, "version", FREED_VERSION))
		list = cJSON_AddArrayToObject(json, "freed");
	while ((addr = pool_next_freed(pool, addr)))
		left++;
	for (; (addr = pool_next_freed(pool, addr)); left--) {
		if (left <= FREED_SAVED_MAX && list)
			cJSON_AddItemToArray(list, cJSON_CreateString(addr_text(addr)));
	}
	text = list ? cJSON_PrintUnformatted(json) : NULL;
	return text ? file_write_atomic(path, text, strlen(text), 0600) : -ENOMEM;
}
