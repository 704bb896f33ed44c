#include "api-relay/directory.h"

#include <string.h>

#include "lib/base/log.h"
#include "lib/kube/watch/api_relay.h"

#define BEAT_MS 5000
#define RETRY_MS 500
#define TIMEOUT_MS 4000
#define CONTACT_MS 15000
#define STALE_MS 60000

static void note_entries(struct directory *directory, const cJSON *data)
{
	cJSON *seen = cJSON_CreateObject();
	const cJSON *entry;

	cJSON_ArrayForEach(entry, data) {
		const cJSON *before =
			cJSON_GetObjectItemCaseSensitive(directory->seen, entry->string);
		const char *text = json_string(entry, "", "");
		bool is_same = before && strcmp(json_string(before, "text", ""), text) == 0;
		cJSON *now = cJSON_AddObjectToObject(seen, entry->string);

		cJSON_AddStringToObject(now, "text", text);
		cJSON_AddNumberToObject(now, "since",
					is_same ? json_number(before, "since", 0)
						: (double)monotonic_ms());
	}
	cJSON_Delete(directory->seen);
	directory->seen = seen;
}

/* A refusal shows contact as well as a success does, and agents that know the replica can stay. */
static void on_written(void *context, const struct fetch_result *result)
{
	AUTO(cJSON_Delete) cJSON *map = NULL;
	struct directory *directory = context;
	bool was_failing = *directory->failure.message;

	directory->fetch = NULL;
	directory->due_ms = monotonic_ms() + (result->error ? RETRY_MS : BEAT_MS);
	if (!result->error)
		directory->answered_ms = monotonic_ms();
	if (kube_errno(result)) {
		kube_describe(result, &directory->failure);
		if (!was_failing)
			log_warn("cannot write the ConfigMap %s/" API_RELAY_NAME ": %s",
				 directory->namespace, directory->failure.message);
		return;
	}
	directory->failure.message[0] = '\0';
	directory->listed = true;
	json_parse(&map, result->body, result->body_size, NULL);
	note_entries(directory, json_get(map, "data"));
}

static char *print_entry(struct directory *directory)
{
	AUTO(cJSON_Delete) cJSON *entry = cJSON_CreateObject();

	cJSON_AddNumberToObject(entry, "version", API_RELAY_ENTRY_VERSION);
	cJSON_AddNumberToObject(entry, "beat", ++directory->beats);
	cJSON_AddStringToObject(entry, "address", directory->address);
	cJSON_AddStringToObject(entry, "certificate", directory->certificate);
	return cJSON_PrintUnformatted(entry);
}

/* A merge patch touches only the entries that it names. A NULL `entry` removes this replica's. */
static void write_entry(struct directory *directory, const char *entry)
{
	AUTO(free) char *path = api_relay_directory_path(directory->namespace);
	AUTO(cJSON_Delete) cJSON *patch = cJSON_CreateObject();
	cJSON *data = cJSON_AddObjectToObject(patch, "data");
	struct kube_request request = { .method = "PATCH",
					.path = path,
					.content_type = "application/merge-patch+json",
					.timeout_ms = TIMEOUT_MS,
					.on_done = on_written,
					.context = directory };
	AUTO(free) char *body = NULL;
	const cJSON *other;

	/* While its own writes fail, a replica cannot tell whether the others' do. */
	cJSON_ArrayForEach(other, directory->seen) {
		if (!*directory->failure.message && strcmp(other->string, directory->name) != 0 &&
		    (double)monotonic_ms() - json_number(other, "since", 0) > STALE_MS)
			cJSON_AddNullToObject(data, other->string);
	}
	if (entry)
		cJSON_AddStringToObject(data, directory->name, entry);
	else
		cJSON_AddNullToObject(data, directory->name);
	request.body = body = cJSON_PrintUnformatted(patch);
	directory->due_ms = monotonic_ms() + BEAT_MS;
	if (path && body)
		kube_start(directory->client, &request, &directory->fetch, &directory->failure);
}

void directory_tick(struct directory *directory)
{
	AUTO(free) char *entry = NULL;

	if (directory->fetch || monotonic_ms() < directory->due_ms)
		return;
	entry = print_entry(directory);
	if (entry)
		write_entry(directory, entry);
}

bool directory_has_contact(const struct directory *directory)
{
	return !directory->answered_ms || monotonic_ms() - directory->answered_ms < CONTACT_MS;
}

void directory_leave(struct directory *directory)
{
	fetch_cancel(take(directory->fetch));
	if (directory->beats)
		write_entry(directory, NULL);
}

void directory_clear(struct directory *directory)
{
	fetch_cancel(take(directory->fetch));
	cJSON_Delete(take(directory->seen));
}
