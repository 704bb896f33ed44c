/*
 * Loading the embedded object. Programs are loaded afresh by every agent. Maps are pinned, and
 * taken over with their contents.
 */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "agent/datapath/internal.h"
#include "lib/base/log.h"
#include "weft.skel.h"

/* The end of a verifier's log says what it refused. */
#define VERIFIER_TAIL 1200

/* libbpf warns of things that callers expect, such as an existing qdisc. */
static bool loading;

static PRINTF(2, 0) int print_libbpf(enum libbpf_print_level level, const char *format,
				     va_list arguments)
{
	AUTO(free) char *text = NULL;
	int length;

	if (level != LIBBPF_WARN)
		return 0;
	length = vasprintf(&text, format, arguments);
	if (length < 0) {
		text = NULL;
		return 0;
	}
	if (length && text[length - 1] == '\n')
		text[--length] = '\0';
	log_write(loading ? LOG_LEVEL_WARN : LOG_LEVEL_DEBUG, "%s",
		  length > VERIFIER_TAIL ? text + length - VERIFIER_TAIL : text);
	return 0;
}

int object_open(struct bpf_object **out)
{
	LIBBPF_OPTS(bpf_object_open_opts, options, .object_name = "weft_");
	struct bpf_object *object;
	const void *bytes;
	size_t size;

	libbpf_set_print(print_libbpf);
	bytes = weft_bpf__elf_bytes(&size);
	object = bpf_object__open_mem(bytes, size, &options);
	if (!object)
		return fail_errno(-errno, "cannot open the embedded BPF object");
	*out = object;
	return 0;
}

int object_map_fd(const struct datapath *datapath, const char *name)
{
	return bpf_object__find_map_fd_by_name(datapath->object, name);
}

int object_program_fd(const struct datapath *datapath, const char *name)
{
	const struct bpf_program *program =
		bpf_object__find_program_by_name(datapath->object, name);

	for (size_t point = 0; point < ATTACH_POINT_COUNT; point++)
		for (size_t i = 0; i < PIPELINE_DIRECTIONS; i++)
			if (datapath->pipeline_fds[point][i] >= 0 &&
			    strcmp(name, pipeline_names[point][i]) == 0)
				return datapath->pipeline_fds[point][i];
	return program ? bpf_program__fd(program) : -ENOENT;
}

int object_set_old_conns(struct bpf_object *object, const struct table_state *old_conns)
{
	const struct bpf_map *constants = bpf_object__find_map_by_name(object, ".rodata");
	struct weft_bpf__rodata *values;
	size_t size;

	if (old_conns->fd < 0)
		return 0;
	values = constants ? (void *)bpf_map__initial_value((void *)constants, &size) : NULL;
	if (!values)
		return -ENOENT;
	values->weft_old_format = conns_format(old_conns);
	return bpf_map__set_inner_map_fd(bpf_object__find_map_by_name(object, "weft_old_conns"),
					 old_conns->fd);
}

static int set_size(const struct datapath *datapath, const char *name, uint32_t entries)
{
	return bpf_map__set_max_entries(bpf_object__find_map_by_name(datapath->object, name),
					entries);
}

static int size_conn_index(const struct datapath *datapath)
{
	const struct bpf_map *conns =
		bpf_object__find_map_by_name(datapath->object, table_map_name(TABLE_CONNS));
	uint32_t flows = bpf_map__max_entries(conns) / 2;
	int error = set_size(datapath, "weft_tickets", queue_pages(flows));

	return error ? error : set_size(datapath, "weft_holds", reservation_blocks(flows));
}

static int choose_maps(struct datapath *datapath, const struct datapath_options *options)
{
	int error = 0;

	for (enum table table = 0; !error && table < TABLE_COUNT; table++)
		if (options->capacity[table])
			error = set_size(datapath, table_map_name(table), options->capacity[table]);
	if (!error && datapath->pin_dir)
		error = inherit_begin(datapath);
	if (!error)
		error = size_conn_index(datapath);
	if (!error && datapath->pin_dir)
		error = inherit_maps(datapath);
	return error ? error : object_set_old_conns(datapath->object, &datapath->old_conns);
}

int object_load(struct datapath *datapath, const struct datapath_options *options)
{
	int error = object_open(&datapath->object);
	uint32_t zero = 0;

	if (!error)
		error = choose_maps(datapath, options);
	if (error)
		return error;

	if (options->two_threads)
		pipelines_defer(datapath);
	loading = true;
	error = bpf_object__load(datapath->object);
	if (!error && options->two_threads)
		error = pipelines_load(datapath);
	loading = false;
	if (!error && datapath->old_conns.fd >= 0)
		error = bpf_map_update_elem(object_map_fd(datapath, "weft_old_conns"), &zero,
					    &datapath->old_conns.fd, BPF_ANY);
	if (error)
		return fail_errno(error, "cannot load the BPF programs, which need Linux 5.15 or "
					 "later and CAP_BPF, CAP_PERFMON and CAP_NET_ADMIN");
	return datapath->handover.pending ? inherit_entries(datapath, ROLE_BY_AGENT) : 0;
}
