#include "tools/cli/ui/rows.h"

#include <event2/http.h>
#include <netinet/in.h>
#include <string.h>
#include <utlist.h>

#include "tools/cli/core/cli.h"
#include "tools/cli/flow/words.h"

#define ROWS_BUDGET (16 << 20)
#define ROWS_SHOWN 100
#define ROWS_KEPT_MIN 4 /* in a group, however short the memory */
#define DNS_PORT 53

struct row {
	struct row *prev, *next;
	uint64_t time_ns;
	size_t size;
	char text[]; /* node, client, arrow, server and detail, with tabs between them */
};

struct row_group {
	struct hash_node node;
	struct row_group *prev, *next;
	struct row *rows; /* in order of time */
	size_t count;
	size_t size;
	enum flow_verdict verdict;
	bool is_dns;
	const char *ends[2];
	char key[]; /* and after it, the text of `ends` */
};

static void drop_oldest_row(struct rows *rows, struct row_group *group)
{
	struct row *row = group->rows;

	DL_DELETE(group->rows, row);
	group->count--;
	rows->size -= row->size;
	free(row);
}

static void drop_oldest_group(struct rows *rows)
{
	struct row_group *group = rows->groups;

	while (group->rows)
		drop_oldest_row(rows, group);
	DL_DELETE(rows->groups, group);
	hash_remove(&rows->index, group);
	rows->size -= group->size;
	free(group);
}

static struct row_group *group_of(struct rows *rows, const struct flow_graph *graph,
				  const struct flow *flow)
{
	__be16 port = flow->flags & FLOW_REPLY ? flow->tuple.sport : flow->tuple.dport;
	bool is_dns = ntohs(port) == DNS_PORT && flow->verdict == FLOW_FORWARDED;
	char ends[2][VERTEX_ID_SIZE], key[2 * VERTEX_ID_SIZE + 16], *text;
	struct row_group *group;
	size_t size;

	graph_vertex_id(ends[0], graph, flow, true);
	graph_vertex_id(ends[1], graph, flow, false);
	snprintf(key, sizeof(key), "%s\t%s\t%d%d", ends[0], ends[1], flow->verdict, is_dns);
	group = hash_find_string(&rows->index, key);
	if (group) {
		DL_DELETE(rows->groups, group);
		DL_APPEND(rows->groups, group);
		return group;
	}
	size = sizeof(*group) + 2 * (strlen(key) + 1);
	group = malloc(size);
	if (!group)
		return NULL;
	*group = (struct row_group){ .size = size, .verdict = flow->verdict, .is_dns = is_dns };
	text = stpcpy(group->key, key);
	for (size_t i = 0; i < 2; i++) {
		group->ends[i] = ++text;
		text = stpcpy(text, ends[i]);
	}
	hash_add_string(&rows->index, group, node, key);
	DL_APPEND(rows->groups, group);
	rows->size += size;
	return group;
}

static struct row *row_new(const struct flow *flow, const char *node)
{
	char client[FLOW_WORDS_SIZE], server[FLOW_WORDS_SIZE], detail[FLOW_WORDS_SIZE];
	char text[4 * FLOW_WORDS_SIZE], name[256];
	struct row *row;
	size_t size;

	flow_words_end(client, flow, true, false);
	flow_words_end(server, flow, false, false);
	flow_words_detail(detail, flow, false);
	snprintf(text, sizeof(text), "%s\t%s\t%s\t%s\t%s", text_escape(name, sizeof(name), node),
		 client, flow->flags & FLOW_REPLY ? "<" : ">", server, detail);
	size = sizeof(*row) + strlen(text) + 1;
	row = malloc(size);
	if (!row)
		return NULL;
	*row = (struct row){ .time_ns = flow->time_ns, .size = size };
	stpcpy(row->text, text);
	return row;
}

void rows_add(struct rows *rows, const struct flow_graph *graph, const struct flow *flow,
	      const char *node, bool live)
{
	struct row_group *group = group_of(rows, graph, flow);
	AUTO(free) struct row *row = group ? row_new(flow, node) : NULL;
	struct row *before = row && group->rows ? group->rows->prev : NULL;

	if (!row)
		return;
	for (const struct row *other = group->rows; other && !live; other = other->next)
		if (other->time_ns == row->time_ns && strcmp(other->text, row->text) == 0)
			return;
	while (before && before->time_ns > row->time_ns)
		before = before == group->rows ? NULL : before->prev;
	DL_APPEND_ELEM(group->rows, before, row);
	rows->size += take(row)->size;
	group->count++;

	while (group->count > (rows->size > ROWS_BUDGET ? ROWS_KEPT_MIN : ROWS_SHOWN))
		drop_oldest_row(rows, group);
	while (rows->size > ROWS_BUDGET) {
		struct row_group *longer = rows->groups;

		/* Whole groups go only when none has a row to spare. */
		while (longer && longer->count <= ROWS_KEPT_MIN)
			longer = longer->next;
		while (longer && longer->count > ROWS_KEPT_MIN)
			drop_oldest_row(rows, longer);
		while (!longer && rows->size > ROWS_BUDGET - ROWS_BUDGET / 16)
			drop_oldest_group(rows);
	}
}

static bool is_end(const char *id, const char *wanted)
{
	size_t length = strlen(wanted);

	if (!length || wanted[length - 1] != '/')
		return strcmp(id, wanted) == 0;
	return strncmp(id, wanted, length) == 0 ||
	       (strncmp(id, "svc/", 4) == 0 && strncmp(id + 4, wanted, length) == 0);
}

static bool group_matches(const struct row_group *group, const char *key, const char *value)
{
	if (strcmp(key, "source") == 0)
		return is_end(group->ends[0], value);
	if (strcmp(key, "destination") == 0)
		return is_end(group->ends[1], value);
	if (strcmp(key, "either") == 0)
		return is_end(group->ends[0], value) || is_end(group->ends[1], value);
	if (strcmp(key, "search") == 0)
		return strcasestr(group->ends[0], value) || strcasestr(group->ends[1], value);
	if (strcmp(key, "verdict") == 0)
		return strcmp(flow_word(flow_verdicts, group->verdict), value) == 0;
	return strcmp(key, "dns") != 0 || !group->is_dns;
}

struct found {
	const struct row *row;
	enum flow_verdict verdict;
};

/* Keeps the list sorted, the newest first. False if the row is older than all of a full list. */
static bool offer(struct found newest[ROWS_SHOWN + 1], size_t *count, struct found found)
{
	size_t place = *count;

	for (; place && newest[place - 1].row->time_ns < found.row->time_ns; place--)
		newest[place] = newest[place - 1];
	newest[place] = found;
	*count += *count < ROWS_SHOWN;
	return place < ROWS_SHOWN;
}

cJSON *rows_to_json(const struct rows *rows, const struct evkeyvalq *query)
{
	cJSON *list = cJSON_CreateArray();
	struct found newest[ROWS_SHOWN + 1];
	char time[FLOW_TIME_SIZE];
	size_t count = 0;

	hash_for_each(const struct row_group, group, &rows->index) {
		const struct row *row = group->rows ? group->rows->prev : NULL;

		for (const struct evkeyval *term = query->tqh_first; term && row;
		     term = term->next.tqe_next)
			if (!group_matches(group, term->key, term->value))
				row = NULL;
		while (row && offer(newest, &count, (struct found){ row, group->verdict }))
			row = row == group->rows ? NULL : row->prev;
	}
	for (size_t i = 0; i < count; i++) {
		const char *cells[] = { flow_time_format(time, newest[i].row->time_ns),
					flow_word(flow_verdicts, newest[i].verdict),
					newest[i].row->text };

		cJSON_AddItemToArray(list, cJSON_CreateStringArray(cells, ARRAY_SIZE(cells)));
	}
	return list;
}

void rows_destroy(struct rows *rows)
{
	while (rows->groups)
		drop_oldest_group(rows);
}
