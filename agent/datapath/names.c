#include "agent/datapath/names.h"

#include <errno.h>
#include <string.h>

#include "agent/datapath/internal.h"
#include "lib/base/addr.h"

struct name_settings *datapath_name_settings(struct datapath *datapath)
{
	return datapath->name_settings;
}

int datapath_name_counts(struct datapath *datapath, struct name_counts *out)
{
	int cpus = libbpf_num_possible_cpus();
	AUTO(free) struct name_counts *each = cpus > 0 ? calloc(cpus, sizeof(*each)) : NULL;
	uint32_t zero = 0;
	int error;

	if (!each)
		return -ENOMEM;
	error = bpf_map_lookup_elem(object_map_fd(datapath, "weft_dns_counts"), &zero, each);
	if (error)
		return error;
	*out = (struct name_counts){};
	for (int cpu = 0; cpu < cpus; cpu++)
		for (size_t i = 0; i < NAME_COUNT_KINDS; i++)
			out->count[i] += each[cpu].count[i];
	return 0;
}

static int32_t ticks_left(const struct grant *grant)
{
	return grant->expires_tick - (uint32_t)(clock_ns(CLOCK_MONOTONIC) >> TICK_SHIFT);
}

static int read_bucket(struct datapath *datapath, uint32_t ifindex, uint32_t number,
		       struct grant_bucket *out)
{
	struct name_key key = name_key_of(ifindex, number);

	return bpf_map_lookup_elem_flags(datapath->tables[TABLE_GRANTS].fd, &key, out, BPF_F_LOCK);
}

/* False if the record's name has been evicted. */
static bool read_name(struct datapath *datapath, uint32_t ifindex, const struct grant *grant,
		      struct learned_name *out)
{
	uint64_t ticks = ticks_left(grant) > 0 ? ticks_left(grant) : 0;
	struct name_key key = name_key_of(ifindex, grant->id);
	struct dns_name name;

	if (table_get(datapath, TABLE_NAMES, &key, &name) || name.size > NAME_TEXT_MAX)
		return false;
	*out = (struct learned_name){ .addr = grant->addr,
				      .trusted = grant->trusted,
				      .seconds_left = (ticks << TICK_SHIFT) / 1000000000 };
	/* No pattern matches a name with any other byte, and a pod chooses them all. */
	for (uint32_t i = 0; i < name.size; i++)
		out->name[i] = name_symbol(name.text[i]) ? name.text[i] : '?';
	return true;
}

static int learned_compare(const void *left, const void *right)
{
	const struct learned_name *a = left, *b = right;

	return strcmp(a->name, b->name) ?: addr_compare(&a->addr, &b->addr);
}

int datapath_learned_names(struct datapath *datapath, uint32_t ifindex, struct learned_names *out)
{
	for (uint32_t number = 0; number < ADDRESS_BUCKETS; number++) {
		struct grant_bucket bucket;
		struct learned_name learned;
		int error = read_bucket(datapath, ifindex, number, &bucket);

		for (size_t way = 0; !error && way < GRANT_WAYS && bucket.way[way].id; way++) {
			if (ticks_left(&bucket.way[way]) >= 0 &&
			    read_name(datapath, ifindex, &bucket.way[way], &learned) &&
			    !array_push(out->items, out->count, learned))
				return -ENOMEM;
		}
		if (error && error != -ENOENT)
			return error;
	}
	array_sort(out->items, out->count, learned_compare);
	return 0;
}

int datapath_learned_name(struct datapath *datapath, uint32_t ifindex, const struct ip_addr *addr,
			  struct learned_name *out)
{
	const struct grant *newest = NULL;
	struct grant_bucket bucket;

	if (read_bucket(datapath, ifindex, address_bucket(datapath->name_settings->salt, addr),
			&bucket))
		return -ENOENT;
	for (const struct grant *grant = bucket.way; grant < bucket.way + GRANT_WAYS; grant++) {
		if (grant->id && addr_equal(&grant->addr, addr) &&
		    (!newest || (int32_t)(grant->used - newest->used) > 0))
			newest = grant;
	}
	return newest && read_name(datapath, ifindex, newest, out) ? 0 : -ENOENT;
}
