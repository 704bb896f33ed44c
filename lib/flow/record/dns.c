#include "lib/flow/record/dns.h"

#include <errno.h>
#include <resolv.h>
#include <string.h>

#include "lib/base/addr.h"
#include "lib/base/util.h"

#define FLAG_RESPONSE 0x8000
#define MASK_OPCODE 0x7800
#define MASK_RCODE 0x000f

/* Limits how much text a small message can expand to through name compression. */
#define ANSWER_TEXT_SIZE 4096

struct cursor {
	const uint8_t *start, *at, *end;
};

struct answers {
	const char *items[2 * DNS_ANSWERS_MAX];
	size_t item_count;
	char text[ANSWER_TEXT_SIZE];
	size_t used;
};

static uint16_t get16(const uint8_t *at)
{
	return at[0] << 8 | at[1];
}

static const uint8_t *read_bytes(struct cursor *cursor, size_t size)
{
	if ((size_t)(cursor->end - cursor->at) < size)
		return NULL;
	cursor->at += size;
	return cursor->at - size;
}

static bool read_name(struct cursor *cursor, char out[NS_MAXDNAME + 1])
{
	int used = dn_expand(cursor->start, cursor->end, cursor->at, out, NS_MAXDNAME);

	if (used < 0)
		return false;
	cursor->at += used;
	memcpy(out + strlen(out), ".", 2);
	return true;
}

static bool add_answer(struct answers *answers, uint16_t type, const char *data)
{
	const char *pair[] = { dns_type_text(type), data };

	if (strlen(pair[0]) + strlen(data) + 2 > sizeof(answers->text) - answers->used)
		return false;
	for (size_t i = 0; i < ARRAY_SIZE(pair); i++) {
		size_t size = strlen(pair[i]) + 1;

		answers->items[answers->item_count++] =
			memcpy(answers->text + answers->used, pair[i], size);
		answers->used += size;
	}
	return true;
}

static bool read_answer(struct cursor *cursor, struct dns_message *message, struct answers *answers)
{
	int owner_size = dn_skipname(cursor->at, cursor->end);
	const uint8_t *head, *data;
	char text[NS_MAXDNAME + 1];
	uint16_t type, size;
	uint32_t ttl;

	if (owner_size < 0 || !read_bytes(cursor, owner_size))
		return false;
	head = read_bytes(cursor, NS_RRFIXEDSZ);
	if (!head)
		return false;
	type = get16(head);
	ttl = (uint32_t)get16(head + 4) << 16 | get16(head + 6);
	size = get16(head + 8);
	data = read_bytes(cursor, size);
	if (!data)
		return false;

	text[0] = '\0';
	if ((type == ns_t_a && size == 4) || (type == ns_t_aaaa && size == 16)) {
		struct ip_addr *addr = &message->addrs[message->addr_count++];

		*addr = addr_from_bytes(size == 4 ? AF_INET : AF_INET6, data);
		addr_format(text, addr);
	} else if (type == ns_t_cname) {
		struct cursor target = { cursor->start, data, cursor->at };

		if (!read_name(&target, text))
			return false;
	}
	if (!answers->item_count || ttl < message->ttl)
		message->ttl = ttl;
	return add_answer(answers, type, text);
}

int dns_parse(struct dns_message *out, const uint8_t *data, size_t size)
{
	struct cursor cursor = { data, data, data + size };
	const uint8_t *header = read_bytes(&cursor, NS_HFIXEDSZ);
	char query[NS_MAXDNAME + 1];
	const uint8_t *question;
	struct answers answers;

	if (!header || get16(header + 2) & MASK_OPCODE || get16(header + 4) != 1)
		return -EINVAL;
	if (!read_name(&cursor, query) || !(question = read_bytes(&cursor, NS_QFIXEDSZ)))
		return -EINVAL;

	out->response = get16(header + 2) & FLAG_RESPONSE;
	out->rcode = out->response ? get16(header + 2) & MASK_RCODE : 0;
	out->type = get16(question);
	out->ttl = 0;
	out->addr_count = answers.item_count = answers.used = 0;
	for (size_t i = 0; out->response && i < get16(header + 6) && i < DNS_ANSWERS_MAX; i++)
		if (!read_answer(&cursor, out, &answers))
			break;

	out->text = flow_name_new(&(struct name_spec){ .kind = NAME_DNS,
						       .name = query,
						       .items = answers.items,
						       .item_count = answers.item_count });
	return out->text ? 0 : -ENOMEM;
}
