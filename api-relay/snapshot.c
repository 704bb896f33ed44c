#include "api-relay/snapshot.h"

#include <errno.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>

#include "lib/linux/thread.h"

#define OPENING_SIZE 128

static atomic_size_t total_size;

static int add_record(struct snapshot *snapshot, struct record *record)
{
	if (!array_push(snapshot->records.items, snapshot->records.count, record))
		return -ENOMEM;
	record_ref(record);
	return 0;
}

int snapshot_new(struct snapshot **out, const struct cache *cache, const char *node,
		 uint64_t version)
{
	AUTO(snapshot_unref) struct snapshot *snapshot = calloc(1, sizeof(*snapshot));
	struct record *record;

	if (!snapshot)
		return -ENOMEM;
	*snapshot = (struct snapshot){ .next_change = cache->next,
				       .version = version,
				       .references = 1,
				       .kind = cache->kind,
				       .signal = -1 };
	record = node ? cache_pods_on(cache, node) : hash_next(&cache->records, NULL);
	for (; record; record = node ? record->next : hash_next(&cache->records, record)) {
		if (add_record(snapshot, record))
			return -ENOMEM;
	}
	*out = take(snapshot);
	return 0;
}

static int compare_keys(const void *a, const void *b)
{
	return strcmp((*(struct record *const *)a)->key, (*(struct record *const *)b)->key);
}

/* In the order of their names, a workload's pods stand together and compress to little. */
static void compress_records(struct snapshot *snapshot)
{
	struct packet *packet = &snapshot->packet;
	char opening[OPENING_SIZE];
	z_stream deflater = {};

	packet->failed = deflater_open(&deflater);
	if (packet->failed)
		return;
	array_sort(snapshot->records.items, snapshot->records.count, compare_keys);
	snprintf(opening, sizeof(opening), "{\"kind\":\"%sList\",\"items\":[",
		 kube_kinds[snapshot->kind].name);
	packet_add(packet, &deflater, opening, strlen(opening));
	for (size_t i = 0; i < snapshot->records.count; i++) {
		const struct record *record = snapshot->records.items[i];

		snprintf(opening, sizeof(opening), "%s" RECORD_OPENING, i ? "," : "",
			 record->version);
		packet_add(packet, &deflater, opening, strlen(opening));
		packet_add(packet, &deflater, record->text, record->size);
	}
	packet_end(packet, &deflater);
	deflateEnd(&deflater);
	total_size += packet->size;
}

static void release_records(struct snapshot *snapshot)
{
	if (snapshot->made) {
		pthread_join(snapshot->thread, NULL);
		event_free(take(snapshot->made));
	}
	if (snapshot->signal >= 0)
		close(take_fd(&snapshot->signal));
	while (snapshot->records.count)
		record_unref(snapshot->records.items[--snapshot->records.count]);
	free(take(snapshot->records.items));
}

void snapshot_make(struct snapshot *snapshot)
{
	compress_records(snapshot);
	release_records(snapshot);
}

static void *run_thread(void *context)
{
	struct snapshot *snapshot = context;

	compress_records(snapshot);
	eventfd_write(snapshot->signal, 1);
	return NULL;
}

static void on_signal(evutil_socket_t fd, short what, void *context)
{
	struct snapshot *snapshot = context;

	release_records(snapshot);
	snapshot->on_made(snapshot->context);
}

int snapshot_make_in_thread(struct snapshot *snapshot, struct event_base *base,
			    void (*on_made)(void *context), void *context)
{
	int err;

	snapshot->on_made = on_made;
	snapshot->context = context;
	snapshot->signal = eventfd(0, EFD_CLOEXEC);
	if (snapshot->signal < 0)
		return -errno;
	snapshot->made = event_new(base, snapshot->signal, EV_READ, on_signal, snapshot);
	if (!snapshot->made)
		return -ENOMEM;
	err = event_add(snapshot->made, NULL) ? -ENOMEM : 0;
	if (!err)
		err = thread_start(&snapshot->thread, run_thread, snapshot);
	if (err)
		event_free(take(snapshot->made));
	return err;
}

struct snapshot *snapshot_ref(struct snapshot *snapshot)
{
	snapshot->references++;
	return snapshot;
}

void snapshot_unref(struct snapshot *snapshot)
{
	if (!snapshot || --snapshot->references)
		return;
	release_records(snapshot);
	total_size -= snapshot->packet.size;
	packet_clear(&snapshot->packet);
	free(snapshot);
}

size_t snapshots_size(void)
{
	return total_size;
}
