#include "agent/datapath/tap.h"

#include <errno.h>

#include "agent/datapath/internal.h"
#include "agent/datapath/pod_filter.h"
#include "lib/base/log.h"
#include "tap.skel.h"

/* These are outside a bandwidth limit's filters too. */
static const struct pod_filter filters[] = {
	{ "weft_tap_out", BPF_TC_INGRESS, FILTER_PRIORITY - 2 },
	{ "weft_tap_in", BPF_TC_EGRESS, FILTER_PRIORITY + 2 },
};

struct tap {
	struct tap_bpf *bpf;
	struct ring_buffer *ring;
	tap_handler *handle;
	void *context;
	int64_t bytes_left;
};

/* libbpf stops at a negative result, having consumed that record. */
static int deliver(void *context, void *record, size_t size)
{
	struct tap *tap = context;

	tap->handle(record, size - sizeof(struct tap_event), tap->context);
	tap->bytes_left -= size;
	return tap->bytes_left > 0 ? 0 : -EAGAIN;
}

int tap_open(struct tap **out, tap_handler *handle, void *context)
{
	AUTO(tap_close) struct tap *tap = calloc(1, sizeof(*tap));

	if (!tap)
		return fail_errno(-ENOMEM, "cannot load the BPF programs for HTTP");
	*tap = (struct tap){ .handle = handle, .context = context };
	object_show_warnings(true);
	tap->bpf = tap_bpf__open_and_load();
	object_show_warnings(false);
	if (tap->bpf)
		tap->ring = ring_buffer__new(tap_fd(tap), deliver, tap, NULL);
	if (!tap->ring)
		return fail_errno(-errno, "cannot load the BPF programs for HTTP");
	*out = take(tap);
	return 0;
}

void tap_close(struct tap *tap)
{
	if (!tap)
		return;
	ring_buffer__free(tap->ring);
	tap_bpf__destroy(tap->bpf);
	free(tap);
}

int tap_attach(const struct tap *tap, int ifindex)
{
	int error = 0;

	for (size_t i = 0; !error && i < ARRAY_SIZE(filters); i++) {
		const struct bpf_program *program =
			bpf_object__find_program_by_name(tap->bpf->obj, filters[i].program);

		error = pod_filter_attach(&filters[i], bpf_program__fd(program), ifindex);
	}
	return error;
}

int tap_detach(int ifindex)
{
	int error = 0;

	for (size_t i = 0; !error && i < ARRAY_SIZE(filters); i++)
		error = pod_filter_detach(&filters[i], ifindex);
	return error;
}

int tap_fd(const struct tap *tap)
{
	return bpf_map__fd(tap->bpf->maps.weft_tap_ring);
}

bool tap_read(struct tap *tap, size_t bytes)
{
	tap->bytes_left = bytes;
	ring_buffer__consume(tap->ring);
	return tap->bytes_left <= 0;
}

void tap_ignore(const struct tap *tap, const struct tap_key *key, uint64_t id)
{
	int map = bpf_map__fd(tap->bpf->maps.weft_tap_conns);
	struct tap_connection connection;

	/* By now another connection may have the same ports. */
	if (bpf_map_lookup_elem(map, key, &connection) || connection.id != id)
		return;
	connection.streams[TAP_CLIENT].limit = connection.streams[TAP_SERVER].limit = 0;
	bpf_map_update_elem(map, key, &connection, BPF_EXIST);
}

const struct tap_counters *tap_counters(const struct tap *tap)
{
	return &tap->bpf->bss->weft_tap_counters;
}

struct bpf_object *tap_object(const struct tap *tap)
{
	return tap->bpf->obj;
}
