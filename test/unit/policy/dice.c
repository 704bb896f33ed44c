#include "test/unit/policy/dice.h"

#include <stdbool.h>

#include "lib/policy/digest.h"
#include "lib/base/util.h"

#define PICK(...) \
	((const char *const[]){ __VA_ARGS__ })[dice(ARRAY_SIZE(((const char *[]){ __VA_ARGS__ })))]

const char *const dice_namespaces[DICE_NAMESPACES] = { "red", "green", "blue" };

static uint64_t state;

void dice_seed(uint64_t seed)
{
	state = seed;
}

unsigned int dice(unsigned int sides)
{
	state = digest_number(state, DIGEST_START);
	return (state >> 16) % sides;
}

static const char *labels(void)
{
	return PICK("{}", "{k: a}", "{k: b}", "{k: a, t: a}", "{k: b, t: b}", "{t: a}");
}

static const char *selector(void)
{
	return PICK("{}", "{}", "{matchLabels: {k: a}}", "{matchLabels: {k: b, t: b}}",
		    "{matchExpressions: [{key: k, operator: In, values: [a, b]}]}",
		    "{matchExpressions: [{key: k, operator: NotIn, values: [a]}]}",
		    "{matchExpressions: [{key: t, operator: Exists}]}",
		    "{matchExpressions: [{key: t, operator: DoesNotExist}]}");
}

static const char *namespace_selector(void)
{
	return dice(5) ? selector() : "{matchLabels: {kubernetes.io/metadata.name: red}}";
}

static const char *audit(void)
{
	return dice(5) ? "{}" : "{weft.io/audit: 'true'}";
}

static const char *cidr(void)
{
	return PICK("'0.0.0.0/0'", "'10.0.0.0/8'", "'10.244.1.0/24'", "'10.244.2.2/32'",
		    "'10.224.0.0/16'", "'::/0'", "'fd00:244::/32'", "'fd00:244:0:2::/126'");
}

/* Up to `most` items, and at least `least`. */
static void list(FILE *out, const char *key, unsigned int least, unsigned int most,
		 void (*item)(FILE *out, bool egress), bool egress)
{
	unsigned int count = least + dice(most - least + 1);

	if (!count && dice(2))
		return;
	fprintf(out, "%s: [", key);
	while (count--) {
		item(out, egress);
		fputs(", ", out);
	}
	fputs("], ", out);
}

void dice_namespace(FILE *out, const char *name)
{
	fprintf(out, "{apiVersion: v1, kind: Namespace, metadata: {name: %s, labels: %s", name,
		labels());
	fprintf(out, ", annotations: %s}}", audit());
}

void dice_node(FILE *out, unsigned int index)
{
	fprintf(out, "{apiVersion: v1, kind: Node, metadata: {name: node%u, labels: %s}, ", index,
		labels());
	fprintf(out, "spec: {podCIDRs: [%s]}, ", PICK("", "10.244.2.0/24", "10.250.0.0/24"));
	fprintf(out, "status: {addresses: [{type: InternalIP, address: 10.224.0.%u}]}}", index + 1);
}

void dice_pod(FILE *out, const char *namespace, const char *name, const char *v4, const char *v6)
{
	fprintf(out,
		"{apiVersion: v1, kind: Pod, metadata: {namespace: %s, name: %s, labels: %s}, ",
		namespace, name, labels());
	fprintf(out, "spec: {serviceAccountName: %s, ", PICK("default", "robot"));
	fprintf(out, "containers: [{name: c, ports: [%s]}]}, ",
		PICK("", "{name: web, containerPort: 80}", "{name: web, containerPort: 81}",
		     "{name: web, containerPort: 80, protocol: UDP}",
		     "{name: web, containerPort: 80}, {name: dns, containerPort: 53, protocol: UDP}"));
	if (v4)
		fprintf(out, "status: {phase: %s, podIPs: [{ip: %s}, {ip: '%s'}]}",
			dice(8) ? "Running" : "Succeeded", v4, v6);
	fputs("}", out);
}

static void peer(FILE *out, bool egress)
{
	switch (dice(5)) {
	case 0:
		fprintf(out, "{podSelector: %s}", selector());
		break;
	case 1:
		fprintf(out, "{namespaceSelector: %s}", namespace_selector());
		break;
	case 2:
		fprintf(out, "{podSelector: %s, ", selector());
		fprintf(out, "namespaceSelector: %s}", namespace_selector());
		break;
	case 3:
		fprintf(out, "{ipBlock: {cidr: %s}}", cidr());
		break;
	default:
		fprintf(out, "{ipBlock: %s}",
			PICK("{cidr: 0.0.0.0/0, except: [10.244.0.0/16]}",
			     "{cidr: 10.0.0.0/8, except: [10.244.1.0/24, 10.244.2.2/32]}",
			     "{cidr: '::/0', except: ['fd00:244:0:1::/64']}"));
	}
}

static void port(FILE *out, bool egress)
{
	fputs(PICK("{port: 80}", "{port: 81}", "{port: 53, protocol: UDP}", "{protocol: UDP}", "{}",
		   "{port: 54, endPort: 80}", "{port: 81, endPort: 65535}",
		   "{port: 80, protocol: SCTP}", "{port: web}", "{port: web, protocol: UDP}",
		   "{port: dns, protocol: UDP}"),
	      out);
}

static void rule(FILE *out, bool egress)
{
	fputs("{", out);
	list(out, egress ? "to" : "from", 0, 3, peer, egress);
	list(out, "ports", 0, 2, port, egress);
	fputs("}", out);
}

void dice_policy(FILE *out, const char *namespace, unsigned int index)
{
	fputs("{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, ", out);
	fprintf(out, "metadata: {namespace: %s, name: p%u, annotations: %s}, ", namespace, index,
		audit());
	fprintf(out, "spec: {podSelector: %s, ", selector());
	fprintf(out, "policyTypes: [%s], ", PICK("", "Ingress", "Egress", "Ingress, Egress"));
	list(out, "ingress", 0, 2, rule, false);
	list(out, "egress", 0, 2, rule, true);
	fputs("}}", out);
}

static void pod_set(FILE *out)
{
	if (dice(2)) {
		fprintf(out, "{namespaces: %s}", namespace_selector());
		return;
	}
	fprintf(out, "{pods: {namespaceSelector: %s, ", namespace_selector());
	fprintf(out, "podSelector: %s}}", selector());
}

static void cluster_peer(FILE *out, bool egress)
{
	unsigned int kind = egress ? dice(16) : 0;

	if (kind < 8)
		pod_set(out);
	else if (kind < 12)
		fprintf(out, "{networks: [%s]}", cidr());
	else if (kind < 15)
		fprintf(out, "{nodes: %s}", selector());
	else
		fputs("{domainNames: [example.com]}", out);
}

static void protocol(FILE *out, bool egress)
{
	fputs(PICK("{tcp: {destinationPort: {number: 80}}}",
		   "{udp: {destinationPort: {number: 53}}}",
		   "{sctp: {destinationPort: {number: 80}}}",
		   "{tcp: {destinationPort: {range: {start: 1, end: 80}}}}",
		   "{tcp: {destinationPort: {range: {start: 81, end: 40000}}}}",
		   "{destinationNamedPort: web}"),
	      out);
}

static void cluster_rule(FILE *out, bool egress)
{
	fprintf(out, "{action: %s, ", PICK("Accept", "Deny", "Pass"));
	list(out, egress ? "to" : "from", 1, 2, cluster_peer, egress);
	list(out, "protocols", 0, 2, protocol, egress);
	fputs("}", out);
}

void dice_cluster_policy(FILE *out, unsigned int index)
{
	fputs("{apiVersion: policy.networking.k8s.io/v1alpha2, kind: ClusterNetworkPolicy, ", out);
	fprintf(out, "metadata: {name: p%u}, spec: {tier: %s, ", index, PICK("Admin", "Baseline"));
	fprintf(out, "priority: %u, subject: ", dice(3));
	pod_set(out);
	fputs(", ", out);
	list(out, "ingress", 0, 3, cluster_rule, false);
	list(out, "egress", 0, 3, cluster_rule, true);
	fputs("}}", out);
}

/* ---- Cilium's kinds ---- */

static void endpoint_selector(FILE *out, bool egress)
{
	fputs(dice(2) ? selector()
		      : PICK("{matchLabels: {'k8s:k': a, io.kubernetes.pod.namespace: red}}",
			     "{matchLabels: {io.cilium.k8s.namespace.labels.k: a}}",
			     "{matchLabels: {'any:io.cilium.k8s.policy.serviceaccount': robot}}",
			     "{matchLabels: {'reserved:host': ''}}"),
	      out);
}

static void entity(FILE *out, bool egress)
{
	fputs(PICK("all", "cluster", "host", "remote-node", "kube-apiserver", "world", "world",
		   "world-ipv6", "none"),
	      out);
}

static void cidr_set(FILE *out, bool egress)
{
	if (dice(2))
		fprintf(out, "{cidr: %s}", cidr());
	else
		fputs(PICK("{cidr: 0.0.0.0/0, except: [192.0.2.0/24]}", "{cidrGroupRef: g}",
			   "{cidrGroupSelector: {matchLabels: {k: a}}, except: [10.250.0.0/24]}"),
		      out);
}

static void node_selector(FILE *out, bool egress)
{
	fputs(selector(), out);
}

static void service_reference(FILE *out, bool egress)
{
	fputs(PICK("{k8sService: {serviceName: s, namespace: red}}",
		   "{k8sService: {serviceName: s}}",
		   "{k8sServiceSelector: {selector: {matchLabels: {k: a}}}}"),
	      out);
}

static void cilium_port(FILE *out, bool egress)
{
	fprintf(out, "{ports: [%s]}",
		PICK("{port: '80'}", "{port: '81', protocol: TCP}", "{port: '0', protocol: UDP}",
		     "{port: '53', endPort: 80}", "{port: web}"));
}

static void cilium_item(FILE *out, bool egress)
{
	static const struct {
		const char *key;
		void (*item)(FILE *out, bool egress);
	} kinds[] = {
		{ "Endpoints", endpoint_selector },
		{ "Entities", entity },
		{ "Entities", entity },
		{ "CIDRSet", cidr_set },
		{ "Nodes", node_selector },
		{ "Services", service_reference },
	};
	unsigned int kind = dice(ARRAY_SIZE(kinds) - !egress);
	char key[16];

	snprintf(key, sizeof(key), "%s%s", egress ? "to" : "from", kinds[kind].key);
	fputs("{", out);
	list(out, key, 0, 3, kinds[kind].item, egress);
	if (dice(5))
		list(out, "toPorts", 0, 2, cilium_port, egress);
	else
		fprintf(out, "icmps: [{fields: [{type: %s}]}]", PICK("8", "EchoReply"));
	fputs("}", out);
}

static void cilium_spec(FILE *out, bool egress)
{
	fprintf(out, "{endpointSelector: %s, ", selector());
	fprintf(out, "enableDefaultDeny: {%s}, ",
		PICK("", "", "ingress: false", "ingress: false, egress: false"));
	list(out, "ingress", 0, 2, cilium_item, false);
	list(out, "egress", 0, 2, cilium_item, true);
	list(out, "ingressDeny", 0, dice(2), cilium_item, false);
	list(out, "egressDeny", 0, dice(2), cilium_item, true);
	fputs("}", out);
}

void dice_cilium_policy(FILE *out, const char *namespace, unsigned int index)
{
	fprintf(out, "{apiVersion: cilium.io/v2, kind: Cilium%sNetworkPolicy, ",
		namespace ? "" : "Clusterwide");
	fprintf(out, "metadata: {namespace: '%s', name: p%u, annotations: %s}, ", namespace ?: "",
		index, audit());
	list(out, "specs", 1, 2, cilium_spec, false);
	fputs("}", out);
}

static void pod_item(FILE *out, bool egress)
{
	fprintf(out, "{%sEndpoints: [", egress ? "to" : "from");
	endpoint_selector(out, egress);
	fputs("], ", out);
	list(out, "toPorts", 0, 1, cilium_port, egress);
	fputs("}", out);
}

void dice_two_ended_policy(FILE *out)
{
	fputs("{kind: CiliumClusterwideNetworkPolicy, ", out);
	fprintf(out, "metadata: {name: both, annotations: %s}, ", audit());
	fprintf(out, "spec: {endpointSelector: %s, ", dice(3) ? "{}" : selector());
	list(out, "ingress", 0, 3, pod_item, false);
	list(out, "egress", 0, 3, pod_item, true);
	list(out, "ingressDeny", 0, 1, pod_item, false);
	fputs("}}", out);
}

void dice_referenced_object(FILE *out)
{
	const char *namespace = dice_namespaces[dice(2)];
	bool api_server = dice(2);

	switch (dice(3)) {
	case 0:
		fprintf(out, "{kind: CiliumCIDRGroup, metadata: {name: g, labels: %s}, ", labels());
		fprintf(out, "spec: {externalCIDRs: [%s]}}", cidr());
		break;
	case 1:
		fprintf(out, "{kind: Service, metadata: {namespace: %s, name: s, labels: %s}, ",
			namespace, labels());
		fprintf(out, "spec: {selector: %s}}", dice(2) ? labels() : "{}");
		break;
	default:
		fprintf(out,
			"{kind: EndpointSlice, addressType: IPv4, metadata: {namespace: %s, name: s, "
			"labels: {kubernetes.io/service-name: %s}}, endpoints: [{addresses: [%s]}]}",
			api_server ? "default" : namespace, api_server ? "kubernetes" : "s",
			PICK("192.0.2.1", "10.224.0.2", "10.250.0.9"));
	}
}
