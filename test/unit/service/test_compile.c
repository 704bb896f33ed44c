/* What a Service and its slices compile to, on the node n1 in zone a. */
#include <netinet/in.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include <cmocka.h>

#include "lib/kube/decode/decode.h"
#include "lib/kube/manifest/load.h"
#include "lib/service/compile.h"
#include "lib/base/addr.h"
#include "lib/base/intern.h"
#include "lib/config/yaml.h"

#define SERVICE_WITH(meta, spec, status)                                             \
	"---\n{apiVersion: v1, kind: Service, metadata: {namespace: x, name: s" meta \
	"}, spec: {" spec "}, status: {loadBalancer: {ingress: [" status "]}}}\n"
#define SERVICE(spec) SERVICE_WITH("", "clusterIP: 10.96.0.5, " spec, "")
#define BALANCER(spec, ingress)                                                                  \
	SERVICE_WITH("", "type: LoadBalancer, clusterIP: 10.96.0.5, ports: [{port: 80}], " spec, \
		     ingress)
#define SLICE_OF(name, type, ports, endpoints)                                                  \
	"---\n{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: " type        \
	", metadata: {namespace: x, name: " name ", labels: {kubernetes.io/service-name: s}}, " \
	"ports: [" ports "], endpoints: [" endpoints "]}\n"
#define SLICE(endpoints) SLICE_OF("s1", "IPv4", "{port: 8}", endpoints)
#define AT(last, rest) "{addresses: [10.0.0." #last "], " rest "},"

#define PORT "ports: [{port: 80}]"
#define NODE_PORT "type: NodePort, ports: [{port: 80, nodePort: 30080}]"
#define HERE "nodeName: n1, "
#define THERE "nodeName: n2, "
#define DRAINING "conditions: {ready: false, serving: true, terminating: true}"
#define STOPPED "conditions: {ready: false, serving: false, terminating: true}"
#define STARTING "conditions: {ready: false, serving: false}"
#define ZONE(zone) "hints: {forZones: [{name: " zone "}]}"
#define NODE(node, zone) "hints: {forNodes: [{name: " node "}], forZones: [{name: " zone "}]}"

#define CLUSTER_IP "ClusterIP 10.96.0.5:80/TCP"
#define REFUSAL "Refusal 10.96.0.5\n"

/* A line for each frontend. After "|" come the outside backends, if they differ. */
static const struct compile_case {
	const char *behaviour, *manifests, *expected;
} cases[] = {
	{ "no endpoints means a refusal", SERVICE(PORT), CLUSTER_IP "\n" REFUSAL },
	{ "ready endpoints serve, and others do not",
	  SERVICE(PORT) SLICE(AT(1, HERE) AT(2, THERE) AT(3, STARTING) AT(4, DRAINING)),
	  CLUSTER_IP " 10.0.0.1:8 10.0.0.2:8\n" REFUSAL },
	{ "draining endpoints serve when none is ready",
	  SERVICE(PORT) SLICE(AT(1, DRAINING) AT(2, STOPPED) AT(3, STARTING)),
	  CLUSTER_IP " 10.0.0.1:8\n" REFUSAL },
	{ "an endpoint in two slices counts once, and is ready if either says so",
	  SERVICE(PORT) SLICE(AT(1, "") AT(2, DRAINING))
		  SLICE_OF("s2", "IPv4", "{port: 8}", AT(1, "") AT(2, "")),
	  CLUSTER_IP " 10.0.0.1:8 10.0.0.2:8\n" REFUSAL },
	{ "a named port has its own number in each slice",
	  SERVICE("ports: [{name: web, port: 80, targetPort: http}]")
		  SLICE_OF("s1", "IPv4", "{name: web, port: 8}", AT(1, ""))
			  SLICE_OF("s2", "IPv4", "{name: web, port: 9}", AT(2, ""))
				  SLICE_OF("s3", "IPv4", "{name: other, port: 7}", AT(3, "")),
	  CLUSTER_IP " 10.0.0.1:8 10.0.0.2:9\n" REFUSAL },
	{ "one number serves two protocols apart",
	  SERVICE("ports: [{name: t, port: 80}, {name: u, port: 80, protocol: UDP}]") SLICE_OF(
		  "s1", "IPv4", "{name: t, port: 8}, {name: u, port: 9, protocol: UDP}", AT(1, "")),
	  CLUSTER_IP " 10.0.0.1:8\nClusterIP 10.96.0.5:80/UDP 10.0.0.1:9\n" REFUSAL },
	{ "a slice's port of another protocol does not match",
	  SERVICE(PORT) SLICE_OF("s1", "IPv4", "{port: 8, protocol: UDP}", AT(1, "")),
	  CLUSTER_IP "\n" REFUSAL },
	{ "each family has its own backends and NodePort",
	  SERVICE("clusterIPs: [10.96.0.5, 'fd00::5'], " NODE_PORT) SLICE(AT(1, ""))
		  SLICE_OF("s2", "IPv6", "{port: 8}", "{addresses: ['fd01::1']}"),
	  CLUSTER_IP " 10.0.0.1:8\nNodePort 0.0.0.0:30080/TCP 10.0.0.1:8\n" REFUSAL
		     "ClusterIP [fd00::5]:80/TCP [fd01::1]:8\nNodePort [::]:30080/TCP [fd01::1]:8\n"
		     "Refusal fd00::5\n" },
	{ "a headless Service is left alone",
	  SERVICE_WITH("", "clusterIP: None, " PORT, "") SLICE(AT(1, "")), "" },
	{ "an ExternalName is left alone",
	  SERVICE_WITH("", "type: ExternalName, externalName: a.test, " PORT, ""), "" },
	{ "another proxy's Service is left alone",
	  SERVICE_WITH(", labels: {service.kubernetes.io/service-proxy-name: other}",
		       "clusterIP: 10.96.0.5, " PORT, ""),
	  "" },

	{ "internal Local narrows only the ClusterIP",
	  SERVICE("internalTrafficPolicy: Local, " NODE_PORT) SLICE(AT(1, HERE) AT(2, THERE)),
	  CLUSTER_IP " 10.0.0.1:8\nNodePort 0.0.0.0:30080/TCP 10.0.0.1:8 10.0.0.2:8\n" REFUSAL },
	{ "internal Local drops while only other nodes have endpoints",
	  SERVICE("internalTrafficPolicy: Local, " PORT) SLICE(AT(2, THERE)),
	  CLUSTER_IP " drop-inside drop-outside\n" REFUSAL },
	{ "internal Local refuses when nobody has one",
	  SERVICE("internalTrafficPolicy: Local, " PORT) SLICE(AT(2, THERE STOPPED)),
	  CLUSTER_IP "\n" REFUSAL },
	{ "external Local narrows only outside clients",
	  SERVICE("externalTrafficPolicy: Local, " NODE_PORT) SLICE(AT(1, HERE) AT(2, THERE)),
	  CLUSTER_IP
	  " 10.0.0.1:8 10.0.0.2:8\n"
	  "NodePort 0.0.0.0:30080/TCP 10.0.0.1:8 10.0.0.2:8 | 10.0.0.1:8 keep\n" REFUSAL },
	{ "external Local falls back to a draining local endpoint before a ready remote one",
	  SERVICE("externalTrafficPolicy: Local, " NODE_PORT)
		  SLICE(AT(1, HERE DRAINING) AT(2, THERE)),
	  CLUSTER_IP
	  " 10.0.0.2:8\nNodePort 0.0.0.0:30080/TCP 10.0.0.2:8 | 10.0.0.1:8 keep\n" REFUSAL },
	{ "external Local drops without a local endpoint",
	  SERVICE("externalTrafficPolicy: Local, " NODE_PORT) SLICE(AT(2, THERE)),
	  CLUSTER_IP " 10.0.0.2:8\n"
		     "NodePort 0.0.0.0:30080/TCP 10.0.0.2:8 | keep drop-outside\n" REFUSAL },

	{ "zone hints narrow the backends", SERVICE(PORT) SLICE(AT(1, ZONE("a")) AT(2, ZONE("b"))),
	  CLUSTER_IP " 10.0.0.1:8\n" REFUSAL },
	{ "one ready endpoint without a hint voids them",
	  SERVICE(PORT) SLICE(AT(1, ZONE("a")) AT(2, "")),
	  CLUSTER_IP " 10.0.0.1:8 10.0.0.2:8\n" REFUSAL },
	{ "an unready endpoint without a hint does not",
	  SERVICE(PORT) SLICE(AT(1, ZONE("a")) AT(2, ZONE("b")) AT(3, STARTING)),
	  CLUSTER_IP " 10.0.0.1:8\n" REFUSAL },
	{ "hints that leave this zone out are ignored",
	  SERVICE(PORT) SLICE(AT(1, ZONE("b")) AT(2, ZONE("c")) AT(3, ZONE("a") ", " DRAINING)),
	  CLUSTER_IP " 10.0.0.1:8 10.0.0.2:8\n" REFUSAL },
	{ "node hints come before zone hints",
	  SERVICE(PORT) SLICE(AT(1, NODE("n1", "a")) AT(2, NODE("n2", "a"))),
	  CLUSTER_IP " 10.0.0.1:8\n" REFUSAL },
	{ "node hints for others fall back to the zone",
	  SERVICE(PORT) SLICE(AT(1, NODE("n3", "b")) AT(2, NODE("n2", "a"))),
	  CLUSTER_IP " 10.0.0.2:8\n" REFUSAL },
	{ "a Local policy ignores hints",
	  SERVICE("internalTrafficPolicy: Local, " PORT)
		  SLICE(AT(1, HERE ZONE("b")) AT(2, THERE ZONE("a"))),
	  CLUSTER_IP " 10.0.0.1:8\n" REFUSAL },

	{ "source ranges guard the load balancer's address alone, each in its family",
	  BALANCER("externalIPs: [10.9.0.1], "
		   "loadBalancerSourceRanges: [10.2.0.0/16, 10.1.0.0/16, 10.2.0.0/16, '::/0']",
		   "{ip: 10.8.0.1}"),
	  CLUSTER_IP "\nLoadBalancer 10.8.0.1:80/TCP from 10.1.0.0/16 from 10.2.0.0/16\n"
		     "ExternalIP 10.9.0.1:80/TCP\n" REFUSAL },
	{ "a proxying load balancer, a host name and another family are left alone",
	  BALANCER("", "{ip: 10.8.0.1, ipMode: Proxy}, {hostname: a.test}, {ip: 'fd08::1'}"),
	  CLUSTER_IP "\n" REFUSAL },
	{ "an outside address cannot capture the node's own ports",
	  BALANCER("", "{ip: 0.0.0.0}, {ip: 127.0.0.1}, {ip: 169.254.169.254}"),
	  CLUSTER_IP "\n" REFUSAL "refused 169.254.169.254\n" },
	{ "a mapped source range guards a mapped address",
	  BALANCER("loadBalancerSourceRanges: ['::ffff:10.2.0.9/112']", "{ip: '::ffff:10.8.0.1'}"),
	  CLUSTER_IP "\nLoadBalancer 10.8.0.1:80/TCP from 10.2.0.0/16\n" REFUSAL },
	{ "the health port answers at the load balancer's address too",
	  BALANCER("externalTrafficPolicy: Local, healthCheckNodePort: 31000", "{ip: 10.8.0.1}")
		  SLICE(AT(1, HERE DRAINING) AT(2, HERE) AT(3, THERE)),
	  CLUSTER_IP " 10.0.0.2:8 10.0.0.3:8\n"
		     "LoadBalancer 10.8.0.1:80/TCP 10.0.0.2:8 10.0.0.3:8 | 10.0.0.2:8 keep\n"
		     "HealthCheck 10.8.0.1:31000/TCP 10.7.0.1:31000 keep\n" REFUSAL
		     "health 31000 counts 1\n" },
	{ "affinity has the API's default timeout", SERVICE("sessionAffinity: ClientIP, " PORT),
	  CLUSTER_IP " sticky 10800\n" REFUSAL },
	{ "SCTP may lead to another port",
	  SERVICE("ports: [{port: 80, protocol: SCTP}]")
		  SLICE_OF("s1", "IPv4", "{port: 8, protocol: SCTP}", AT(1, "")),
	  "ClusterIP 10.96.0.5:80/SCTP 10.0.0.1:8\n" REFUSAL },
};

static int address_order(const void *a, const void *b)
{
	return addr_compare(a, b);
}

static void print_backends(FILE *out, struct backend_list list)
{
	struct backend_value sorted[8];

	assert_true(list.count <= ARRAY_SIZE(sorted));
	for (uint32_t i = 0; i < list.count; i++) {
		sorted[i] = list.items[i];
		assert_int_equal(sorted[i].hash, backend_hash(&sorted[i].addr, sorted[i].port));
		assert_true(!i || sorted[i - 1].hash < sorted[i].hash);
	}
	qsort(sorted, list.count, sizeof(*sorted), address_order);
	for (uint32_t i = 0; i < list.count; i++)
		fprintf(out, " %s", addr_port_text(&sorted[i].addr, sorted[i].port));
}

static void print_frontend(FILE *out, const struct planned_frontend *frontend)
{
	const struct frontend_content *content = &frontend->content;
	char text[FRONTEND_TEXT_SIZE];

	assert_int_equal(!!(content->flags & FRONTEND_CLUSTER_IP),
			 frontend->kind == KIND_CLUSTER_IP || frontend->kind == KIND_REFUSAL);
	assert_int_equal(!!(content->flags & FRONTEND_HOST_PORT), frontend->kind == KIND_HOST_PORT);

	fprintf(out, "%s %s", frontend_kind_name(frontend->kind),
		frontend_format(text, &frontend->key));
	print_backends(out, content->inside);
	if (content->inside.items != content->outside.items) {
		fputs(" |", out);
		print_backends(out, content->outside);
	}
	for (uint32_t i = 0; i < content->sources.count; i++)
		fprintf(out, " from %s", prefix_text(&content->sources.items[i]));
	if (content->affinity_seconds)
		fprintf(out, " sticky %u", content->affinity_seconds);
	fprintf(out, "%s%s%s\n", content->flags & FRONTEND_KEEP_SOURCE ? " keep" : "",
		content->flags & FRONTEND_DROP_INSIDE ? " drop-inside" : "",
		content->flags & FRONTEND_DROP_OUTSIDE ? " drop-outside" : "");
}

static void assert_plan(const struct service_plan *plan, const char *expected)
{
	char text[2048] = "";
	FILE *out = fmemopen(text, sizeof(text), "w");

	for (size_t i = 0; i < plan->count; i++)
		print_frontend(out, &plan->frontends[i]);
	if (plan->health_port)
		fprintf(out, "health %u counts %u\n", plan->health_port, plan->local_endpoints);
	if (plan->has_refused_addr)
		fprintf(out, "refused %s\n", addr_text(&plan->refused_addr));
	fclose(out);
	assert_string_equal(text, expected);
}

static void compile(struct service_plan *plan, const char *manifests)
{
	struct service_node node = { .name = intern("n1"), .zone = intern("a") };
	AUTO(store_free) struct store *store = NULL;
	struct parse_error error = {};

	assert_int_equal(addr_parse("10.7.0.1", &node.addr[FAMILY_V4]), 0);
	assert_int_equal(store_new(&store), 0);
	if (store_load_text(store, manifests, &error))
		fail_msg("line %u: %s", error.line, error.message);
	assert_int_equal(service_compile(plan, store, store_service(store, "x", "s"), &node), 0);
	intern_unref(node.name);
	intern_unref(node.zone);
}

static void run_case(void **state)
{
	const struct compile_case *test = *state;
	AUTO(service_plan_clear) struct service_plan plan = {};

	compile(&plan, test->manifests);
	assert_plan(&plan, test->expected);
}

static void an_unreadable_source_range_opens_no_family(void **state)
{
	static const char text[] =
		"{metadata: {name: s}, status: {loadBalancer: {ingress: [{ip: 10.8.0.1}]}}, spec: "
		"{type: LoadBalancer, clusterIP: 10.96.0.5, ports: [{port: 80}],"
		" loadBalancerSourceRanges: [10.0.0.0/33]}}";
	AUTO(service_plan_clear) struct service_plan plan = {};
	AUTO(store_free) struct store *store = NULL;
	AUTO(cJSON_Delete) cJSON *json = NULL;
	const struct kube_object *object;
	struct parse_error error;

	assert_int_equal(yaml_parse(&json, text, strlen(text), &error), 0);
	assert_int_equal(kube_decode(&object, KUBE_SERVICE, json, DECODE_API, &error), 0);
	assert_int_equal(store_new(&store), 0);
	assert_int_equal(service_compile(&plan, store, (const struct kube_service *)object,
					 &(struct service_node){}),
			 0);
	assert_plan(&plan, CLUSTER_IP "\nLoadBalancer 10.8.0.1:80/TCP from 0.0.0.0/32\n" REFUSAL);
	assert_non_null(strstr(plan.warning, "10.0.0.0/33"));
	kube_object_unref(object);
}

static void affinity_is_shared_by_the_frontends_of_one_port(void **state)
{
	AUTO(service_plan_clear) struct service_plan plan = {};

	compile(&plan, SERVICE("type: NodePort, sessionAffinity: ClientIP, ports: ["
			       "{name: a, port: 80, nodePort: 30080}, {name: b, port: 81}]"));
	assert_int_equal(plan.frontends[1].kind, KIND_NODE_PORT);
	assert_int_equal(plan.frontends[0].content.affinity_id,
			 plan.frontends[1].content.affinity_id);
	assert_int_not_equal(plan.frontends[0].content.affinity_id,
			     plan.frontends[2].content.affinity_id);
}

static void a_host_port_follows_its_host_ip(void **state)
{
	AUTO(service_plan_clear) struct service_plan plan = {};
	struct port_mapping ports[] = {
		{ .host_port = 1, .container_port = 8, .proto = IPPROTO_TCP },
		{ addr_wildcard(FAMILY_V4), 2, 8, IPPROTO_UDP },
		{ .host_port = 3, .container_port = 8, .proto = IPPROTO_TCP },
	};
	struct ip_addr pod[FAMILY_COUNT];

	assert_int_equal(addr_parse("fd07::1", &ports[2].host_addr), 0);
	assert_int_equal(addr_parse("10.0.0.1", &pod[FAMILY_V4]), 0);
	assert_int_equal(addr_parse("fd01::1", &pod[FAMILY_V6]), 0);
	assert_int_equal(host_ports_compile(&plan, ports, ARRAY_SIZE(ports), pod), 0);
	assert_plan(&plan, "HostPort 0.0.0.0:1/TCP 10.0.0.1:8 keep\n"
			   "HostPort [::]:1/TCP [fd01::1]:8 keep\n"
			   "HostPort 0.0.0.0:2/UDP 10.0.0.1:8 keep\n"
			   "HostPort [fd07::1]:3/TCP [fd01::1]:8 keep\n");
}

int main(void)
{
	struct CMUnitTest tests[3 + ARRAY_SIZE(cases)] = {
		cmocka_unit_test(affinity_is_shared_by_the_frontends_of_one_port),
		cmocka_unit_test(a_host_port_follows_its_host_ip),
		cmocka_unit_test(an_unreadable_source_range_opens_no_family),
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
		tests[3 + i] = (struct CMUnitTest){ .name = cases[i].behaviour,
						    .test_func = run_case,
						    .initial_state = (void *)&cases[i] };
	return cmocka_run_group_tests_name("service compiler", tests, NULL, NULL);
}
