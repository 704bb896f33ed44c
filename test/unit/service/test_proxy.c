/* The proxy and its tables, over a model of the kernel's maps. */
#include <netinet/in.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include <cmocka.h>

#include "lib/kube/manifest/load.h"
#include "agent/core/reconciler.h"
#include "agent/service/proxy.h"
#include "lib/base/addr.h"
#include "test/unit/service/table_model.h"

/* ---- An agent, as far as Services go ---- */

struct rig {
	struct datapath kernel;
	struct store *store;
	struct service_tables *tables;
	struct proxy *proxy;
	char problem[600]; /* the latest report */
};

static void on_change(void *context, const struct kube_object *old, const struct kube_object *new)
{
	proxy_mark(((struct rig *)context)->proxy, old);
	proxy_mark(((struct rig *)context)->proxy, new);
}

static void on_problem(const struct owner *owner, void *context)
{
	struct rig *rig = context;

	snprintf(rig->problem, sizeof(rig->problem), "%s: %s", owner->key.name,
		 owner->problem ?: "solved");
}

static void on_health_port(const struct owner *owner, uint16_t old_port, void *context)
{
}

static void stop(struct rig *rig)
{
	proxy_free(take(rig->proxy));
	service_tables_close(take(rig->tables));
}

static void start(struct rig *rig)
{
	struct proxy_hooks hooks = { on_problem, on_health_port, rig };

	stop(rig);
	rig->kernel.dies_at = 0;
	assert_int_equal(service_tables_open(&rig->tables, &rig->kernel), 0);
	assert_int_equal(proxy_new(&rig->proxy, rig->store, rig->tables, &hooks), 0);
	assert_int_equal(
		proxy_set_node(rig->proxy, &(struct service_node){ .name = "n1", .zone = "" }), 0);
}

static void settle(struct rig *rig)
{
	while (proxy_run(rig->proxy, 2))
		continue;
	datapath_commit(&rig->kernel);
	assert_false(service_tables_collect(rig->tables, UINT64_MAX, NO_DEADLINE));
}

/* A whole pass. Returns a bit for each table that it repaired. */
static unsigned int verify(struct rig *rig)
{
	unsigned int repaired = 0;
	int result = service_tables_verify(rig->tables, true, &repaired);

	while (result > 0)
		result = service_tables_verify(rig->tables, false, &repaired);
	assert_int_equal(result, 0);
	return repaired;
}

static int rig_open(void **state)
{
	struct rig *rig = *state = calloc(1, sizeof(*rig));
	struct store_subscriber subscriber = { KUBE_BIT(KUBE_SERVICE) | KUBE_BIT(KUBE_SLICE),
					       on_change, NULL, rig };

	assert_int_equal(store_new(&rig->store), 0);
	assert_int_equal(store_subscribe(rig->store, &subscriber), 0);
	start(rig);
	return 0;
}

static int rig_close(void **state)
{
	struct rig *rig = *state;

	stop(rig);
	store_free(rig->store);
	free(rig);
	return 0;
}

PRINTF(2, 3) static void load(struct rig *rig, const char *format, ...)
{
	struct parse_error error = {};
	char text[4096];
	va_list args;

	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	if (store_load_text(rig->store, text, &error))
		fail_msg("%s: %s", text, error.message);
}

/* Service sN has the ClusterIP 10.96.0.N and UDP port 80, and is older than those after it. */
static void put_service(struct rig *rig, int number, const char *spec)
{
	load(rig,
	     "{apiVersion: v1, kind: Service, metadata: {namespace: x, name: s%d, "
	     "creationTimestamp: '2026-01-01T00:00:%02dZ'}, status: {loadBalancer: {ingress: "
	     "[{ip: 10.8.0.1}]}}, spec: {clusterIP: 10.96.0.%d, "
	     "ports: [{port: 80, nodePort: %d, protocol: UDP}], %s}}",
	     number, number, number, 30000 + number, spec);
}

/* Bit N of the mask stands for the backend 10.0.0.N:8. Odd ones are on this node. */
static void put_slice(struct rig *rig, int slice, int service, uint32_t mask)
{
	char endpoints[2048] = "";

	for (int bit = 0; bit < 32; bit++) {
		if (mask >> bit & 1)
			sprintf(endpoints + strlen(endpoints),
				"{addresses: [10.0.0.%d], nodeName: n%d},", bit, bit % 2);
	}
	load(rig,
	     "{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv4, metadata: "
	     "{namespace: x, name: e%d, labels: {kubernetes.io/service-name: s%d}}, "
	     "ports: [{port: 8, protocol: UDP}], endpoints: [%s]}",
	     slice, service, endpoints);
}

static struct frontend_key key_of(const char *address, uint16_t port)
{
	struct frontend_key key = { .port = htons(port), .proto = IPPROTO_UDP };

	assert_int_equal(addr_parse(address, &key.addr), 0);
	return key;
}

static uint32_t mask_of(struct datapath *kernel, struct backend_set set)
{
	uint32_t mask = 0;

	for (uint32_t slot = 0; slot < set.count; slot++) {
		struct backend_value backend = {};

		assert_int_equal(table_get(kernel, TABLE_BACKENDS,
					   &(struct backend_key){ set.id, slot }, &backend),
				 0);
		mask |= 1u << (ntohl(backend.addr.word[3]) & 31);
	}
	return mask;
}

#define ABSENT UINT32_MAX

static uint32_t backends(struct rig *rig, const char *address, uint16_t port)
{
	struct frontend_key key = key_of(address, port);
	struct frontend_value value;

	if (table_get(&rig->kernel, TABLE_FRONTENDS, &key, &value))
		return ABSENT;
	return mask_of(&rig->kernel, value.inside);
}

static void a_change_writes_only_what_it_touches(void **state)
{
	struct rig *rig = *state;

	for (int i = 1; i <= 20; i++) {
		put_service(rig, i, "type: NodePort");
		put_slice(rig, i, i, 3u << i);
	}
	settle(rig);
	assert_int_equal(rig->kernel.count[TABLE_BACKENDS], 20 * 2);

	rig->kernel.writes = rig->kernel.generation = 0;
	put_slice(rig, 7, 7, 0x7);
	settle(rig);
	assert_int_equal(backends(rig, "0.0.0.0", 30007), 0x7);
	assert_int_equal(rig->kernel.writes, 3 + 2 + 2); /* the set, its frontends, the old set */
	assert_int_equal(rig->kernel.generation, 1);

	put_service(rig, 7, "type: NodePort, selector: {a: b}");
	settle(rig);
	assert_int_equal(rig->kernel.writes, 7);
	assert_int_equal(rig->kernel.generation, 1);
}

static void a_replaced_set_outlives_its_frontend(void **state)
{
	struct rig *rig = *state;
	uint64_t before_ms;

	put_service(rig, 1, "");
	put_slice(rig, 1, 1, 0x3);
	settle(rig);

	before_ms = monotonic_ms();
	put_slice(rig, 1, 1, 0x4);
	assert_false(proxy_run(rig->proxy, 10));
	assert_true(service_tables_collect(rig->tables, before_ms + SERVICE_SET_GRACE_MS - 1,
					   NO_DEADLINE));
	assert_int_equal(rig->kernel.count[TABLE_BACKENDS], 3);
	assert_false(service_tables_collect(rig->tables, monotonic_ms() + SERVICE_SET_GRACE_MS,
					    NO_DEADLINE));
	assert_int_equal(rig->kernel.count[TABLE_BACKENDS], 1);
}

static void a_restart_writes_nothing_but_removes_the_deleted_last(void **state)
{
	struct rig *rig = *state;

	for (int i = 1; i <= 4; i++) {
		put_service(
			rig, i,
			"type: LoadBalancer, loadBalancerSourceRanges: [10.0.0.0/8, 9.0.0.0/16]");
		put_slice(rig, i, i, 7u << i);
	}
	settle(rig);
	rig->kernel.writes = 0;
	start(rig);
	settle(rig);
	assert_int_equal(rig->kernel.writes, 0);

	store_remove(rig->store, KUBE_SERVICE, "x", "s4");
	start(rig);
	assert_true(proxy_run(rig->proxy, 2));
	assert_int_equal(backends(rig, "10.96.0.4", 80), 7u << 4);
	settle(rig);
	assert_int_equal(backends(rig, "10.96.0.4", 80), ABSENT);
	assert_int_equal(rig->kernel.count[TABLE_BACKENDS], 9);
}

static void a_full_table_stops_growth_but_not_replacement(void **state)
{
	struct rig *rig = *state;

	rig->kernel.capacity[TABLE_BACKENDS] = 16;
	put_service(rig, 1, "");
	put_slice(rig, 1, 1, 0x3);
	put_service(rig, 2, "");
	put_slice(rig, 2, 2, 0xfff0);
	settle(rig);

	put_slice(rig, 2, 2, 0x1fff0);
	put_slice(rig, 1, 1, 0xc);
	settle(rig);
	assert_string_equal(rig->problem,
			    "s2: 10.96.0.2:80/UDP is not up to date: tables.backends is full");
	assert_int_equal(backends(rig, "10.96.0.2", 80), 0xfff0);
	assert_int_equal(backends(rig, "10.96.0.1", 80), 0xc);
	assert_int_equal(rig->proxy->problem_count, 1);

	rig->kernel.capacity[TABLE_BACKENDS] = 64;
	proxy_retry(rig->proxy);
	settle(rig);
	assert_string_equal(rig->problem, "s2: solved");
	assert_int_equal(backends(rig, "10.96.0.2", 80), 0x1fff0);
	assert_int_equal(rig->proxy->problem_count + rig->proxy->retry_count, 0);
}

static void an_external_ip_cannot_take_a_cluster_ip(void **state)
{
	struct rig *rig = *state;

	put_service(rig, 1, "externalIPs: [10.96.0.2]");
	put_slice(rig, 1, 1, 0x1);
	settle(rig);
	put_service(rig, 2, "");
	put_slice(rig, 2, 2, 0x2);
	settle(rig);
	assert_int_equal(backends(rig, "10.96.0.2", 80), 0x2);
	assert_string_equal(rig->problem, "s1: 10.96.0.2:80/UDP is taken by the ClusterIP of x/s2");

	store_remove(rig->store, KUBE_SERVICE, "x", "s2");
	settle(rig);
	assert_int_equal(backends(rig, "10.96.0.2", 80), 0x1);
	assert_string_equal(rig->problem, "s1: solved");
}

static void an_address_never_stays_with_its_former_owner(void **state)
{
	struct rig *rig = *state;

	rig->kernel.capacity[TABLE_BACKENDS] = 8;
	put_service(rig, 1, "externalIPs: [10.9.0.1]");
	put_slice(rig, 1, 1, 0x1);
	put_service(rig, 2, "externalIPs: [10.9.0.1]");
	put_slice(rig, 2, 2, 0xfff0);
	settle(rig);
	assert_int_equal(backends(rig, "10.9.0.1", 80), 0x1);

	put_service(rig, 1, "");
	settle(rig);
	assert_int_equal(backends(rig, "10.9.0.1", 80), ABSENT);
}

static void the_newest_sandbox_has_the_host_port(void **state)
{
	struct port_mapping port = { .host_port = 53, .container_port = 8, .proto = IPPROTO_UDP };
	struct endpoint pods[2];
	struct rig *rig = *state;

	for (int i = 0; i < 2; i++) {
		pods[i] = (struct endpoint){ .pod_namespace = "x",
					     .pod_name = "p",
					     .addrs.addr = { addr_from_v4(htonl(0x0a000000 + i)) },
					     .value.ifindex = 10 + i,
					     .ports = &port,
					     .port_count = 1 };
		assert_int_equal(proxy_add_endpoint(rig->proxy, &pods[i], true), 0);
		assert_int_equal(backends(rig, "0.0.0.0", 53), 1 << i);
	}
	proxy_remove_endpoint(rig->proxy, &pods[0]);
	settle(rig);
	assert_int_equal(backends(rig, "0.0.0.0", 53), 0x2);
	assert_int_equal(rig->proxy->owners.count, 1);
	proxy_remove_endpoint(rig->proxy, &pods[1]);
	assert_int_equal(backends(rig, "0.0.0.0", 53), ABSENT);
}

static uint32_t roll(uint32_t *seed, uint32_t sides)
{
	*seed = hash_mix(*seed, 1);
	return *seed % sides;
}

static void change_something(struct rig *rig, uint32_t *seed)
{
	static const char *const specs[] = {
		"",
		"type: NodePort, externalTrafficPolicy: Local",
		"externalIPs: [10.9.0.1, 10.96.0.1]",
		"externalIPs: [10.9.0.1, 10.8.0.1], internalTrafficPolicy: Local",
		"type: LoadBalancer, loadBalancerSourceRanges: [10.0.0.0/8]",
		"type: LoadBalancer, sessionAffinity: ClientIP",
	};
	int number = 1 + (int)roll(seed, 5), action = (int)roll(seed, 8);
	char name[8];

	snprintf(name, sizeof(name), "%c%d", action ? 's' : 'e', number);
	if (action < 2)
		store_remove(rig->store, action ? KUBE_SERVICE : KUBE_SLICE, "x", name);
	else if (action < 5)
		put_service(rig, number, specs[roll(seed, ARRAY_SIZE(specs))]);
	else
		put_slice(rig, number, 1 + (int)roll(seed, 5), (uint32_t)action * *seed % 64);
}

static int compare_frontend(const void *key, const void *stored, void *context)
{
	struct datapath **kernels = context;
	const struct frontend_value *a = stored;
	struct frontend_value b = {};

	assert_int_equal(table_get(kernels[1], TABLE_FRONTENDS, key, &b), 0);
	assert_int_equal(mask_of(kernels[0], a->inside), mask_of(kernels[1], b.inside));
	assert_int_equal(mask_of(kernels[0], a->outside), mask_of(kernels[1], b.outside));
	assert_int_equal(!a->source_set, !b.source_set);
	assert_int_equal(a->affinity_id, b.affinity_id);
	assert_int_equal(a->flags, b.flags);
	return 0;
}

static void assert_equals_a_fresh_agent(struct rig *rig)
{
	AUTO(free) struct rig *fresh = calloc(1, sizeof(*fresh));

	fresh->store = rig->store;
	start(fresh);
	settle(fresh);
	assert_int_equal(verify(rig), 0);
	assert_memory_equal(rig->kernel.count, fresh->kernel.count, sizeof(fresh->kernel.count));
	assert_int_equal(rig->proxy->problem_count, fresh->proxy->problem_count);
	assert_int_equal(rig->proxy->owners.count, store_count(rig->store, KUBE_SERVICE));
	table_each(&rig->kernel, TABLE_FRONTENDS, compare_frontend,
		   (struct datapath *[]){ &rig->kernel, &fresh->kernel });
	stop(fresh);
}

static void any_history_of_changes_and_crashes_ends_like_a_fresh_start(void **state)
{
	struct rig *rig = *state;
	uint32_t seed = 1;

	for (int round = 0; round < 600; round++) {
		for (uint32_t changes = 1 + roll(&seed, 4); changes; changes--) {
			change_something(rig, &seed);
			if (roll(&seed, 2))
				proxy_run(rig->proxy, 1);
		}
		if (!roll(&seed, 5)) {
			rig->kernel.dies_at = rig->kernel.writes + 1 + roll(&seed, 8);
			settle(rig);
			start(rig);
		}
		settle(rig);
		assert_equals_a_fresh_agent(rig);
	}
}

static void entries_that_someone_else_changed_are_put_back(void **state)
{
	static const enum table tables[] = { TABLE_FRONTENDS, TABLE_BACKENDS, TABLE_SOURCES };
	struct rig *rig = *state;
	uint32_t seed = 2;

	for (int i = 1; i <= 3; i++) {
		put_service(rig, i, "type: LoadBalancer, loadBalancerSourceRanges: [10.0.0.0/8]");
		put_slice(rig, i, i, 7u << i);
	}
	settle(rig);

	for (int round = 0; round < 60; round++) {
		enum table table = tables[round % 3];
		struct entry *entries = rig->kernel.entries[table];
		struct entry *victim = &entries[roll(&seed, rig->kernel.count[table])];

		if (round % 2)
			memmove(victim, &entries[--rig->kernel.count[table]], sizeof(*victim));
		else
			(table == TABLE_BACKENDS ? victim->value : victim->key)[12] ^= 1;

		rig->kernel.damaged = true;
		assert_int_equal(verify(rig), 1u << table);
		settle(rig);
		rig->kernel.damaged = false;
		assert_equals_a_fresh_agent(rig);
	}
}

static void changes_during_a_verification_are_not_taken_for_damage(void **state)
{
	struct rig *rig = *state;
	unsigned int repaired = 0;
	uint32_t seed = 3;

	settle(rig);
	for (int round = 0; round < 20; round++) {
		int result = service_tables_verify(rig->tables, true, &repaired);

		while (result > 0) {
			change_something(rig, &seed);
			settle(rig);
			result = service_tables_verify(rig->tables, false, &repaired);
		}
		assert_int_equal(result, 0);
		assert_int_equal(repaired, 0);
		assert_equals_a_fresh_agent(rig);
	}
}

#define RIG_TEST(name) cmocka_unit_test_setup_teardown(name, rig_open, rig_close)

int main(void)
{
	const struct CMUnitTest tests[] = {
		RIG_TEST(a_change_writes_only_what_it_touches),
		RIG_TEST(a_replaced_set_outlives_its_frontend),
		RIG_TEST(a_restart_writes_nothing_but_removes_the_deleted_last),
		RIG_TEST(a_full_table_stops_growth_but_not_replacement),
		RIG_TEST(an_external_ip_cannot_take_a_cluster_ip),
		RIG_TEST(an_address_never_stays_with_its_former_owner),
		RIG_TEST(the_newest_sandbox_has_the_host_port),
		RIG_TEST(entries_that_someone_else_changed_are_put_back),
		RIG_TEST(changes_during_a_verification_are_not_taken_for_damage),
		RIG_TEST(any_history_of_changes_and_crashes_ends_like_a_fresh_start),
	};

	return cmocka_run_group_tests_name("service proxy", tests, NULL, NULL);
}
