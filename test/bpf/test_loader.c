/* A new agent takes over the maps and programs that the last one left pinned and attached. */
#include <bpf/bpf.h>
#include <errno.h>
#include <net/if.h>
#include <netinet/in.h>
#include <string.h>
#include <sys/mount.h>

#include "lib/base/log.h"
#include "test/bpf/check.h"
#include "test/bpf/rig.h"

#define BPFFS "/sys/fs/bpf"

static struct datapath *open_pinned(uint32_t peers, uint32_t prefixes, uint32_t conns)
{
	struct datapath_options options = {
		.pin_dir = BPFFS "/weft",
		.capacity = { [TABLE_PEERS] = peers,
			      [TABLE_PREFIXES] = prefixes,
			      [TABLE_CONNS] = conns },
	};
	struct datapath *datapath = NULL;

	assert_int_equal(datapath_open(&datapath, &options), 0);
	return datapath;
}

static int isolate(void **state)
{
	rig_isolate();
	return mount("bpf", BPFFS, "bpf", 0, NULL);
}

static int put_peer(struct datapath *datapath, enum table table, uint32_t number, uint32_t value)
{
	struct ip_addr addr = addr_from_v4(number);
	struct ip_prefix prefix = prefix_of_addr(&addr);

	return table_put(datapath, table, table == TABLE_PEERS ? (void *)&addr : &prefix, &value);
}

static int delete_entry(const void *key, const void *value, void *context)
{
	return table_delete(context, TABLE_PREFIXES, key);
}

static void drain(struct datapath *datapath)
{
	for (int pass = 0; pass < 2; pass++)
		while (datapath_sweep(datapath) > 0)
			;
	assert_false(datapath_migration(datapath).draining);
	assert_int_not_equal(access(BPFFS "/weft/weft_conns_old", F_OK), 0);
}

static void tables_are_counted_kept_and_resized(void **state)
{
	AUTO(datapath_close) struct datapath *datapath = open_pinned(3, 4, 64);
	uint32_t mark = datapath_node(datapath)->handled_mark, value;
	struct ip_addr second = addr_from_v4(2);

	for (uint32_t i = 0; i < 6; i++) {
		assert_int_equal(put_peer(datapath, TABLE_PEERS, i % 3, i), 0);
		assert_int_equal(put_peer(datapath, TABLE_PREFIXES, i % 3, i), 0);
	}
	assert_int_equal(put_peer(datapath, TABLE_PEERS, 9, 0), -ENOSPC);
	assert_int_equal(table_count(datapath, TABLE_PEERS), 3);
	assert_int_equal(table_count(datapath, TABLE_PREFIXES), 3);
	datapath_close(take(datapath));

	/* The trie would not fit. */
	datapath = open_pinned(10, 2, 128);
	assert_int_equal(datapath_node(datapath)->handled_mark, mark);
	assert_int_equal(table_capacity(datapath, TABLE_PEERS), 10);
	assert_int_equal(table_capacity(datapath, TABLE_PREFIXES), 4);
	assert_int_equal(table_capacity(datapath, TABLE_CONNS), 128);
	assert_true(datapath_migration(datapath).draining);
	drain(datapath);
	assert_int_equal(table_get(datapath, TABLE_PEERS, &second, &value), 0);
	assert_int_equal(value, 5);
	assert_int_equal(put_peer(datapath, TABLE_PEERS, 9, 0), 0);
	assert_int_equal(table_count(datapath, TABLE_PEERS), 4);
	assert_int_equal(table_count(datapath, TABLE_PREFIXES), 3);
	assert_int_equal(table_each(datapath, TABLE_PREFIXES, delete_entry, datapath), 0);
	assert_int_equal(table_count(datapath, TABLE_PREFIXES), 0);
}

#define SCANNED_ENTRIES 3000

/* The value of each entry is its number. */
static int note_visit(const void *key, const void *value, void *context)
{
	bool *visited = context;

	visited[*(const uint32_t *)value] = true;
	return 0;
}

static void delete_peer(struct datapath *datapath, enum table table, uint32_t number)
{
	struct ip_addr addr = addr_from_v4(number);
	struct ip_prefix prefix = prefix_of_addr(&addr);

	assert_int_equal(
		table_delete(datapath, table, table == TABLE_PEERS ? (void *)&addr : &prefix), 0);
}

static void check_scan(struct datapath *datapath, enum table table, uint32_t parity)
{
	bool visited[SCANNED_ENTRIES] = {};
	struct table_cursor cursor = {};
	int more;

	for (uint32_t i = 0; i < SCANNED_ENTRIES; i++)
		assert_int_equal(put_peer(datapath, table, i, i), 0);
	assert_int_equal(table_scan(datapath, table, &cursor, note_visit, visited), 1);

	/* With one parity or the other, this deletes the key at which the cursor stands. */
	for (uint32_t i = parity; i < SCANNED_ENTRIES; i += 2)
		delete_peer(datapath, table, i);
	while ((more = table_scan(datapath, table, &cursor, note_visit, visited)) > 0)
		;
	assert_int_equal(more, 0);
	for (uint32_t i = !parity; i < SCANNED_ENTRIES; i += 2)
		assert_true(visited[i]);
}

static void a_scan_misses_nothing_while_other_entries_are_deleted(void **state)
{
	AUTO(datapath_close) struct datapath *datapath = NULL;

	assert_int_equal(datapath_open(&datapath, &(struct datapath_options){}), 0);
	for (uint32_t parity = 0; parity < 2; parity++) {
		check_scan(datapath, TABLE_PEERS, parity);
		check_scan(datapath, TABLE_PREFIXES, parity);
	}
}

static void a_new_agent_replaces_the_attachments(void **state)
{
	AUTO(datapath_close) struct datapath *old = open_pinned(10, 4, 128);
	AUTO(datapath_close) struct datapath *new = open_pinned(10, 4, 128);
	int ifindex;

	rig_ip("link add eth0 type veth peer name fabric\n");
	ifindex = if_nametoindex("eth0");
	assert_false(datapath_is_attached(old, ATTACH_UPLINK, ifindex));
	assert_int_equal(datapath_attach(old, ATTACH_UPLINK, ifindex), 0);
	assert_int_equal(datapath_attach_xdp(old, ifindex, true), 0);
	assert_false(datapath_is_attached(new, ATTACH_UPLINK, ifindex));

	assert_int_equal(datapath_attach(new, ATTACH_UPLINK, ifindex), 0);
	assert_int_equal(datapath_attach_xdp(new, ifindex, true), 0);
	assert_int_equal(datapath_attach_xdp(new, ifindex, false), 0);
	assert_true(datapath_is_attached(new, ATTACH_UPLINK, ifindex));
	assert_false(datapath_is_attached(old, ATTACH_UPLINK, ifindex));

	for (int i = 0; i < 2; i++) {
		assert_int_equal(datapath_detach(ifindex), 0);
		assert_int_equal(datapath_detach_xdp(new, ifindex), 0);
	}
	assert_false(datapath_is_attached(new, ATTACH_UPLINK, ifindex));
}

static void running_programs_keep_their_tables_until_the_new_ones_are_filled(void **state)
{
	AUTO(datapath_close) struct datapath *old = open_pinned(10, 4, 128);
	AUTO(datapath_close) struct datapath *new = NULL;
	struct ip_addr addr = addr_from_v4(2);
	uint32_t value;
	int ifindex;

	rig_ip("link add eth1 type veth peer name fabric1\n");
	ifindex = if_nametoindex("eth1");
	assert_int_equal(datapath_attach(old, ATTACH_UPLINK, ifindex), 0);
	assert_int_equal(put_peer(old, TABLE_PEERS, 2, 7), 0);
	assert_int_equal(unlink(BPFFS "/weft/weft_routes"), 0);

	new = open_pinned(10, 4, 128);
	assert_false(datapath_is_live(new));
	assert_string_equal(datapath_migration(new).reason, "weft_routes is missing");
	assert_true(datapath_migration(new).must_fill);
	assert_int_equal(table_get(new, TABLE_PEERS, &addr, &value), 0);
	assert_int_equal(put_peer(new, TABLE_PEERS, 2, value + 1), 0);
	assert_int_equal(datapath_attach(new, ATTACH_UPLINK, ifindex), 0);
	assert_true(datapath_is_attached(old, ATTACH_UPLINK, ifindex));
	assert_int_equal(table_get(old, TABLE_PEERS, &addr, &value), 0);
	assert_int_equal(value, 7);
	assert_int_not_equal(access(BPFFS "/weft/weft_routes", F_OK), 0);

	assert_int_equal(datapath_go_live(new), 0);
	assert_true(datapath_is_attached(new, ATTACH_UPLINK, ifindex));
	assert_false(datapath_migration(new).draining);
	datapath_close(take(new));
	new = open_pinned(10, 4, 128);
	assert_true(datapath_is_live(new));
	assert_int_equal(table_get(new, TABLE_PEERS, &addr, &value), 0);
	assert_int_equal(value, 8);
}

static void put_v1(int fd, const struct conn_key *key, const struct conn_value *conn)
{
	uint8_t value[CONN_V1_SIZE];

	memcpy(value, conn, CONN_V1_SAME_SIZE);
	memcpy(value + CONN_V1_SAME_SIZE, &conn->orig, CONN_V1_SIZE - CONN_V1_SAME_SIZE);
	assert_int_equal(bpf_map_update_elem(fd, key, value, BPF_ANY), 0);
}

/* The lab upgrades from the real release. This lets other kernels verify the same code. */
static void connections_of_format_1_are_drained(void **state)
{
	AUTO(close)
	int fd = bpf_map_create(BPF_MAP_TYPE_HASH, NULL, sizeof(struct conn_key), CONN_V1_SIZE, 128,
				NULL);
	AUTO(datapath_close) struct datapath *datapath = open_pinned(10, 4, 128);
	struct conn_key reply_key,
		key = { { addr_from_v4(1), addr_from_v4(2), 5, 6 }, IPPROTO_TCP, SCOPE_HOST };
	struct conn_value reply, conn = {
		.out = key.tuple,
		.phase = PHASE_OPEN,
		.packets = 9,
		.orig.egress = 77,
		.seen_tick = clock_ns(CLOCK_MONOTONIC) >> TICK_SHIFT,
	};

	reply = conn;
	reply.flags = CONN_REPLY;
	tuple_reverse(&reply.out, &key.tuple);
	conn_reverse_key(&reply_key, &key, &conn);
	put_v1(fd, &key, &conn);
	put_v1(fd, &reply_key, &reply);
	datapath_node(datapath)->version = 1;
	datapath_close(take(datapath));
	assert_int_equal(unlink(BPFFS "/weft/weft_conns"), 0);
	assert_int_equal(bpf_obj_pin(fd, BPFFS "/weft/weft_conns"), 0);

	datapath = open_pinned(10, 4, 128);
	assert_int_equal(datapath_migration(datapath).format, 1);
	datapath_node(datapath)->timeout_ticks[TIMEOUT_TCP_OPEN] = 3600;
	assert_int_equal(datapath_go_live(datapath), 0);
	drain(datapath);
	assert_int_equal(table_get(datapath, TABLE_CONNS, &key, &conn), 0);
	assert_int_equal(conn.packets, 9);
	assert_int_equal(conn.orig.egress, 77);
	assert_int_equal(datapath_usage(datapath)->counts.established, 1);
}

static void maps_of_an_unknown_format_are_refused(void **state)
{
	AUTO(datapath_close) struct datapath *datapath = open_pinned(10, 4, 128);
	struct datapath_options options = { .pin_dir = BPFFS "/weft" };
	struct datapath *refused = NULL;

	datapath_node(datapath)->version = MAPS_VERSION + 1;
	assert_int_equal(datapath_open(&refused, &options), -EPROTO);
	assert_non_null(strstr(log_last_error(), "have format"));
	assert_int_equal(datapath_node(datapath)->version, MAPS_VERSION + 1);
	datapath_node(datapath)->version = MAPS_VERSION;
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(tables_are_counted_kept_and_resized),
		cmocka_unit_test(a_scan_misses_nothing_while_other_entries_are_deleted),
		cmocka_unit_test(a_new_agent_replaces_the_attachments),
		cmocka_unit_test(running_programs_keep_their_tables_until_the_new_ones_are_filled),
		cmocka_unit_test(connections_of_format_1_are_drained),
		cmocka_unit_test(maps_of_an_unknown_format_are_refused),
	};

	return cmocka_run_group_tests_name("loader", tests, isolate, NULL);
}
