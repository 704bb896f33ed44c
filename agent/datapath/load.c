/*
 * The tc hooks' programs, whose verification is most of the agent's start. libbpf loads an object's
 * programs in turn, so each direction is loaded from a copy of the object, over the same maps.
 */
#include <errno.h>
#include <fcntl.h>

#include "agent/datapath/internal.h"
#include "lib/linux/thread.h"

const char *const pipeline_names[ATTACH_POINT_COUNT][PIPELINE_DIRECTIONS] = {
	[ATTACH_POD] = { "weft_from_pod", "weft_from_host" },
	[ATTACH_UPLINK] = { "weft_from_uplink", "weft_to_uplink" },
	[ATTACH_TUNNEL] = { "weft_from_tunnel", "weft_from_host" },
};

struct share {
	struct datapath *datapath;
	size_t direction;
	struct bpf_object *copy;
	int error;
};

static struct bpf_program *program_of(struct bpf_object *object, size_t point, size_t direction)
{
	return bpf_object__find_program_by_name(object, pipeline_names[point][direction]);
}

void pipelines_defer(struct datapath *datapath)
{
	for (size_t point = 0; point < ATTACH_POINT_COUNT; point++)
		for (size_t direction = 0; direction < PIPELINE_DIRECTIONS; direction++)
			bpf_program__set_autoload(program_of(datapath->object, point, direction),
						  false);
}

static int open_share(struct share *share)
{
	struct bpf_program *program;
	struct bpf_map *map;
	int error = object_open(&share->copy);

	if (!error)
		error = object_set_old_conns(share->copy, &share->datapath->old_conns);
	if (error)
		return error;
	bpf_object__for_each_program(program, share->copy)
		bpf_program__set_autoload(program, false);
	for (size_t point = 0; point < ATTACH_POINT_COUNT; point++)
		bpf_program__set_autoload(program_of(share->copy, point, share->direction), true);
	bpf_object__for_each_map(map, share->copy) {
		if (!error && !bpf_map__is_internal(map))
			error = bpf_map__reuse_fd(
				map, object_map_fd(share->datapath, bpf_map__name(map)));
	}
	return error;
}

static void *load_share(void *context)
{
	struct share *share = context;

	share->error = bpf_object__load(share->copy);
	for (size_t point = 0; !share->error && point < ATTACH_POINT_COUNT; point++) {
		int *fd = &share->datapath->pipeline_fds[point][share->direction];

		*fd = fcntl(bpf_program__fd(program_of(share->copy, point, share->direction)),
			    F_DUPFD_CLOEXEC, 0);
		if (*fd < 0)
			share->error = -errno;
	}
	return NULL;
}

int pipelines_load(struct datapath *datapath)
{
	struct share in = { .datapath = datapath }, out = { .datapath = datapath, .direction = 1 };
	int error = open_share(&in) ?: open_share(&out);
	pthread_t thread;

	if (!error) {
		bool beside = thread_start(&thread, load_share, &out) == 0;

		load_share(&in);
		if (beside)
			pthread_join(thread, NULL);
		else
			load_share(&out);
		error = in.error ?: out.error;
	}
	bpf_object__close(in.copy);
	bpf_object__close(out.copy);
	return error;
}
