/* The BPF object that is embedded in the agent: opening it, and finding its maps and programs. */
#include <errno.h>
#include <malloc.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "agent/datapath/internal.h"
#include "lib/base/log.h"
#include "weft.skel.h"

/* The end of a verifier's log says what it refused. */
#define VERIFIER_TAIL 1200

static bool show_warnings;

void object_show_warnings(bool show)
{
	show_warnings = show;
}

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
	log_write(show_warnings ? LOG_LEVEL_WARN : LOG_LEVEL_DEBUG, "%s",
		  length > VERIFIER_TAIL ? text + length - VERIFIER_TAIL : text);
	return 0;
}

/* If the object is opened again, its pages come back from the agent's file. */
void object_release_memory(void)
{
	size_t size, page = getpagesize();
	const char *bytes = weft_bpf__elf_bytes(&size);
	size_t skipped = -(uintptr_t)bytes % page;

	(void)madvise((void *)(bytes + skipped), (size - skipped) / page * page, MADV_DONTNEED);
	malloc_trim(0);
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

	if (datapath->reloaded_fd >= 0 && strcmp(name, TC_PROGRAM) == 0)
		return datapath->reloaded_fd;
	return program ? bpf_program__fd(program) : -ENOENT;
}

int object_configure(struct bpf_object *object, const struct datapath *datapath, uint32_t omitted)
{
	const struct bpf_map *constants = bpf_object__find_map_by_name(object, ".rodata");
	const struct table_state *old_conns = &datapath->old_conns;
	struct weft_bpf__rodata *values;
	size_t size;

	values = constants ? (void *)bpf_map__initial_value((void *)constants, &size) : NULL;
	if (!values)
		return -ENOENT;
	values->weft_omitted_features = omitted;
	if (old_conns->fd < 0)
		return 0;
	values->weft_old_format = conns_format(old_conns);
	return bpf_map__set_inner_map_fd(bpf_object__find_map_by_name(object, "weft_old_conns"),
					 old_conns->fd);
}

bool datapath_is_live(const struct datapath *datapath)
{
	return !datapath->handover.pending;
}
