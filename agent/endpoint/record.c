#include "agent/endpoint/record.h"

#include <errno.h>
#include <limits.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>

#include "lib/kube/decode/decode.h"
#include "lib/base/addr.h"
#include "lib/base/file.h"
#include "lib/base/mac.h"
#include "weft/cni.h"

/* Well above the largest Pod that the API server stores. */
#define RECORD_SIZE_MAX (8 << 20)
#define NAME_LENGTH_MAX 255

/* The members of struct endpoint that are text. */
static const struct {
	const char *key;
	size_t offset;
} names[] = {
	{ "namespace", offsetof(struct endpoint, pod_namespace) },
	{ "name", offsetof(struct endpoint, pod_name) },
	{ "uid", offsetof(struct endpoint, pod_uid) },
	{ "containerID", offsetof(struct endpoint, container_id) },
	{ "interface", offsetof(struct endpoint, interface) },
	{ "network", offsetof(struct endpoint, network) },
};

static char **name_at(struct endpoint *endpoint, size_t index)
{
	return (char **)((char *)endpoint + names[index].offset);
}

static const char *name_of(const struct endpoint *endpoint, size_t index)
{
	return *(char *const *)((const char *)endpoint + names[index].offset);
}

void endpoint_clear(struct endpoint *endpoint)
{
	for (size_t i = 0; i < ARRAY_SIZE(names); i++)
		free(*name_at(endpoint, i));
	free(endpoint->ports);
	if (endpoint->last_pod)
		kube_object_unref(&endpoint->last_pod->meta);
	*endpoint = (struct endpoint){};
}

bool endpoint_note_pod(struct endpoint *endpoint, const struct kube_pod *pod)
{
	const struct kube_pod *last = endpoint->last_pod;

	if (!pod || (last && last->meta.labels.items == pod->meta.labels.items &&
		     last->ports == pod->ports && last->service_account == pod->service_account))
		return false;
	endpoint->last_pod = kube_as_pod(kube_object_ref(&pod->meta));
	if (last)
		kube_object_unref(&last->meta);
	return true;
}

static int read_names(struct endpoint *endpoint, const cJSON *json, struct parse_error *error)
{
	const char *host_interface = json_string(json, "hostInterface", "");

	if (strlen(host_interface) != HOST_INTERFACE_LENGTH ||
	    strspn(host_interface, "0123456789abcdefghijklmnopqrstuvwxyz") != HOST_INTERFACE_LENGTH)
		return parse_fail(error, -EINVAL, 0, "hostInterface is not a name of Weft's");
	memcpy(endpoint->host_interface, host_interface, HOST_INTERFACE_LENGTH + 1);

	for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
		const char *text = json_string(json, names[i].key, "");

		if (strlen(text) > NAME_LENGTH_MAX)
			return parse_fail(error, -EINVAL, 0, "%s is longer than %d characters",
					  names[i].key, NAME_LENGTH_MAX);
		*name_at(endpoint, i) = strdup(text);
		if (!name_of(endpoint, i))
			return parse_fail(error, -ENOMEM, 0, "out of memory");
	}
	return 0;
}

/* -1 unless the member is a whole number from 0 to max. */
static int64_t read_number(const cJSON *json, const char *key, int64_t max)
{
	double number = json_number(json, key, -1);

	return number >= 0 && number <= (double)max && number == (double)(int64_t)number
		       ? (int64_t)number
		       : -1;
}

/* Go matches keys in any case, and containerd writes these with a capital. */
static const cJSON *port_member(const cJSON *item, const char *key)
{
	return cJSON_IsObject(item) ? cJSON_GetObjectItem(item, key) : NULL;
}

static int read_port(struct port_mapping *port, const cJSON *item, struct parse_error *error)
{
	int64_t host_port = read_number(port_member(item, "hostPort"), "", UINT16_MAX);
	int64_t container_port = read_number(port_member(item, "containerPort"), "", UINT16_MAX);
	const char *protocol = json_string(port_member(item, "protocol"), "", "");
	const char *host_addr = json_string(port_member(item, "hostIP"), "", "");

	*port = (struct port_mapping){ .proto = IPPROTO_TCP };
	if (host_port < 0 || container_port < 1)
		return parse_fail(error, -EINVAL, 0,
				  "portMappings: hostPort and containerPort must be 1 to 65535");
	if (protocol[0] && (proto_parse(protocol, &port->proto) || port->proto == IPPROTO_ICMP ||
			    port->proto == IPPROTO_ICMPV6))
		return parse_fail(error, -EINVAL, 0,
				  "portMappings: protocol \"%.20s\" is not tcp, udp or sctp",
				  protocol);
	if (host_addr[0] && addr_parse(host_addr, &port->host_addr))
		return parse_fail(error, -EINVAL, 0,
				  "portMappings: hostIP \"%.60s\" is not an address", host_addr);
	port->host_port = host_port;
	port->container_port = container_port;
	return 0;
}

static int read_ports(struct endpoint *endpoint, const cJSON *list, struct parse_error *error)
{
	int count = cJSON_GetArraySize(list);
	const cJSON *item;

	if (list && (!cJSON_IsArray(list) || count > RECORD_PORTS_MAX))
		return parse_fail(error, -EINVAL, 0, "portMappings must be a list of at most %d",
				  RECORD_PORTS_MAX);
	if (!count)
		return 0;
	endpoint->ports = calloc(count, sizeof(*endpoint->ports));
	if (!endpoint->ports)
		return parse_fail(error, -ENOMEM, 0, "out of memory");
	cJSON_ArrayForEach(item, list) {
		struct port_mapping *port = &endpoint->ports[endpoint->port_count];
		int err = read_port(port, item, error);

		if (err)
			return err;
		/* Some runtimes also list the ports that are not published. */
		endpoint->port_count += port->host_port != 0;
	}
	return 0;
}

static int read_addresses(struct endpoint *endpoint, const cJSON *list, struct parse_error *error)
{
	const cJSON *item;

	cJSON_ArrayForEach(item, list) {
		struct ip_addr addr;

		if (addr_parse(json_string(item, "", ""), &addr))
			return parse_fail(error, -EINVAL, 0, "addresses holds something else");
		endpoint->addrs.addr[addr_family(&addr)] = addr;
	}
	return 0;
}

int endpoint_from_json(struct endpoint *out, const cJSON *json, struct parse_error *error)
{
	AUTO(endpoint_clear) struct endpoint endpoint = {};
	int64_t ifindex = read_number(json, "ifindex", INT_MAX);
	int64_t created = read_number(json, "created", INT64_C(1) << 53);
	int err = read_names(&endpoint, json, error);

	if (!err && (ifindex < 1 || mac_parse(json_string(json, "mac", ""), endpoint.value.mac)))
		err = parse_fail(error, -EINVAL, 0, "ifindex or mac is missing or invalid");
	if (!err)
		err = read_ports(&endpoint, json_get(json, "portMappings"), error);
	if (!err)
		err = read_addresses(&endpoint, json_get(json, "addresses"), error);
	if (err)
		return err;

	endpoint.value.ifindex = ifindex;
	endpoint.created = created > 0 ? created : time(NULL);
	*out = endpoint;
	endpoint = (struct endpoint){};
	return 0;
}

static bool write_port(cJSON *list, const struct port_mapping *port)
{
	cJSON *item = cJSON_CreateObject();

	return cJSON_AddItemToArray(list, item) &&
	       cJSON_AddNumberToObject(item, "hostPort", port->host_port) &&
	       cJSON_AddNumberToObject(item, "containerPort", port->container_port) &&
	       cJSON_AddStringToObject(item, "protocol", proto_text(port->proto)) &&
	       (addr_is_unset(&port->host_addr) ||
		cJSON_AddStringToObject(item, "hostIP", addr_text(&port->host_addr)));
}

cJSON *endpoint_to_json(const struct endpoint *endpoint)
{
	AUTO(cJSON_Delete) cJSON *json = cJSON_CreateObject();
	cJSON *addresses, *ports;
	bool ok = true;

	for (size_t i = 0; ok && i < ARRAY_SIZE(names); i++)
		ok = cJSON_AddStringToObject(json, names[i].key, name_of(endpoint, i));
	addresses = cJSON_AddArrayToObject(json, "addresses");
	ports = cJSON_AddArrayToObject(json, "portMappings");
	ok = ok && addresses && ports &&
	     cJSON_AddStringToObject(json, "hostInterface", endpoint->host_interface) &&
	     cJSON_AddNumberToObject(json, "ifindex", endpoint->value.ifindex) &&
	     cJSON_AddStringToObject(json, "mac", mac_text(endpoint->value.mac)) &&
	     cJSON_AddNumberToObject(json, "created", (double)endpoint->created);

	for (enum family family = 0; ok && family < FAMILY_COUNT; family++) {
		const struct ip_addr *addr = &endpoint->addrs.addr[family];

		if (!addr_is_unset(addr))
			ok = cJSON_AddItemToArray(addresses, cJSON_CreateString(addr_text(addr)));
	}
	for (size_t i = 0; ok && i < endpoint->port_count; i++)
		ok = write_port(ports, &endpoint->ports[i]);
	return ok ? take(json) : NULL;
}

static bool write_named_port(cJSON *list, const struct kube_pod_port *port)
{
	cJSON *item = cJSON_CreateObject();

	return cJSON_AddItemToArray(list, item) &&
	       cJSON_AddStringToObject(item, "name", port->name) &&
	       cJSON_AddNumberToObject(item, "containerPort", port->port) &&
	       cJSON_AddStringToObject(item, "protocol", proto_text(port->protocol));
}

/* In the API's own form, so that the same decoder reads it back. */
static bool write_pod(cJSON *json, const struct kube_pod *pod)
{
	cJSON *object = cJSON_AddObjectToObject(json, "pod");
	cJSON *metadata = cJSON_AddObjectToObject(object, "metadata");
	cJSON *labels = cJSON_AddObjectToObject(metadata, "labels");
	cJSON *spec = cJSON_AddObjectToObject(object, "spec");
	cJSON *containers = cJSON_AddArrayToObject(spec, "containers");
	cJSON *container = containers ? cJSON_CreateObject() : NULL;
	cJSON *ports = cJSON_AddArrayToObject(container, "ports");
	bool ok = cJSON_AddItemToArray(containers, container) && labels && ports &&
		  cJSON_AddStringToObject(metadata, "namespace", pod->meta.namespace) &&
		  cJSON_AddStringToObject(metadata, "name", pod->meta.name) &&
		  cJSON_AddStringToObject(spec, "serviceAccountName", pod->service_account);

	for (size_t i = 0; ok && i < pod->meta.labels.count; i++)
		ok = cJSON_AddStringToObject(labels, pod->meta.labels.items[i].key,
					     pod->meta.labels.items[i].value);
	for (size_t i = 0; ok && i < pod->port_count; i++)
		ok = write_named_port(ports, &pod->ports[i]);
	return ok;
}

static int record_path(char out[PATH_MAX], const char *dir, const char *host_interface)
{
	int length = snprintf(out, PATH_MAX, "%s/%s.json", dir, host_interface);

	return length < PATH_MAX ? 0 : -ENAMETOOLONG;
}

int record_save(const char *dir, const struct endpoint *endpoint, bool disconnected)
{
	AUTO(cJSON_Delete) cJSON *json = endpoint_to_json(endpoint);
	AUTO(free) char *text = NULL;
	char path[PATH_MAX];
	int err = record_path(path, dir, endpoint->host_interface);

	if (err)
		return err;
	if (cJSON_AddNumberToObject(json, "version", RECORD_VERSION) &&
	    (!endpoint->last_pod || write_pod(json, endpoint->last_pod)) &&
	    cJSON_AddBoolToObject(json, "disconnected", disconnected))
		text = cJSON_PrintUnformatted(json);
	if (!text)
		return -ENOMEM;

	err = file_write_atomic(path, text, strlen(text), 0600);
	if (err == -ENOENT && !file_make_dirs(dir, 0700))
		err = file_write_atomic(path, text, strlen(text), 0600);
	return err;
}

int record_load(const char *dir, const char *host_interface, struct endpoint *out,
		bool *disconnected, struct parse_error *error)
{
	AUTO(kube_object_unref) const struct kube_object *pod = NULL;
	AUTO(cJSON_Delete) cJSON *json = NULL;
	AUTO(free) char *text = NULL;
	char path[PATH_MAX];
	size_t size = 0;
	int err = record_path(path, dir, host_interface);

	if (!err)
		err = file_read(path, RECORD_SIZE_MAX, &text, &size);
	if (err)
		return parse_fail(error, err, 0, "%s", strerror(-err));
	err = json_parse(&json, text, size, error);
	if (err)
		return err;
	if (json_number(json, "version", 0) != RECORD_VERSION)
		return parse_fail(error, -EPROTONOSUPPORT, 0, "its format is not version %d",
				  RECORD_VERSION);
	if (strcmp(json_string(json, "hostInterface", ""), host_interface) != 0 ||
	    !cJSON_GetArraySize(json_get(json, "addresses")))
		return parse_fail(error, -EINVAL, 0, "it is about another link, or has no address");

	if (json_get(json, "pod"))
		err = kube_decode(&pod, KUBE_POD, json_get(json, "pod"), DECODE_API, error);
	if (!err)
		err = endpoint_from_json(out, json, error);
	if (err)
		return err;
	endpoint_note_pod(out, kube_as_pod(pod));
	*disconnected = json_bool(json, "disconnected", false);
	return 0;
}

bool record_exists(const char *dir, const char *host_interface)
{
	char path[PATH_MAX];

	return !record_path(path, dir, host_interface) && !access(path, F_OK);
}

void record_delete(const char *dir, const char *host_interface)
{
	char path[PATH_MAX];

	if (!record_path(path, dir, host_interface))
		unlink(path);
}
