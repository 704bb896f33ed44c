/* Reads and checks the runtime's variables and network configuration. */
#include "plugin/call.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "lib/http/unix_client.h"
#include "lib/base/text.h"
#include "weft/cni.h"

#define IDENTIFIER_MAX 255

const char *const cni_versions[CNI_VERSION_COUNT] = { "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0" };

int call_fail(struct call *call, enum cni_code code, const char *format, ...)
{
	char message[sizeof(call->error)];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(message, sizeof(message), format, arguments);
	va_end(arguments);
	text_escape(call->error, sizeof(call->error), message);
	return code;
}

int call_fail_memory(struct call *call)
{
	return call_fail(call, CNI_FAILED, "out of memory");
}

void call_clear(struct call *call)
{
	cJSON_Delete(call->config);
	cJSON_Delete(call->result);
	free(call->arguments);
	*call = (struct call){};
}

/* The specification's rule for network names and container ids. */
static bool is_identifier(const char *text)
{
	if (!isalnum((unsigned char)text[0]) || strlen(text) > IDENTIFIER_MAX)
		return false;
	for (; *text; text++) {
		if (!isalnum((unsigned char)*text) && !strchr("_.-", *text))
			return false;
	}
	return true;
}

/* The kernel's rule, and no '%', which it would replace with a number. */
static bool is_interface_name(const char *text)
{
	return strlen(text) < IF_NAMESIZE && !strpbrk(text, "/:% \t\n\v\f\r") &&
	       strcmp(text, ".") != 0 && strcmp(text, "..") != 0;
}

static int read_version(struct call *call)
{
	const cJSON *version = json_get(call->config, "cniVersion");

	if (version && !cJSON_IsString(version))
		return call_fail(call, CNI_UNDECODABLE, "cniVersion is %s, not a string",
				 json_type_name(version));
	for (enum cni_version each = 0; version && each < CNI_VERSION_COUNT; each++) {
		if (strcmp(version->valuestring, cni_versions[each]) == 0) {
			call->version = each;
			return 0;
		}
	}
	return call_fail(call, CNI_INCOMPATIBLE_VERSION,
			 "incompatible CNI version: cniVersion is %.40s, and %s supports %s to %s",
			 version ? version->valuestring : "missing", CNI_PLUGIN_NAME,
			 cni_versions[0], cni_versions[CNI_VERSION_COUNT - 1]);
}

int call_read_config(struct call *call, const char *text, size_t size)
{
	struct parse_error error;
	const cJSON *socket;
	int code;

	if (json_parse(&call->config, text, size, &error))
		return call_fail(call, CNI_UNDECODABLE,
				 "cannot decode the network configuration, at line %u: %s",
				 error.line ?: 1, error.message);
	if (!cJSON_IsObject(call->config))
		return call_fail(call, CNI_UNDECODABLE,
				 "the network configuration is %s, not a JSON object",
				 json_type_name(call->config));
	code = read_version(call);
	if (code)
		return code;

	call->network = json_string(call->config, "name", "");
	if (!is_identifier(call->network))
		return call_fail(call, CNI_BAD_CONFIG,
				 "the network's name \"%.80s\" is missing or invalid: use letters, "
				 "digits, '_', '.' and '-'",
				 call->network);

	socket = json_get(call->config, "socket");
	call->socket_path = socket ? json_string(socket, "", "") : AGENT_SOCKET_DEFAULT;
	if (call->socket_path[0] != '/')
		return call_fail(call, CNI_BAD_CONFIG, "socket must be an absolute path");
	return 0;
}

static const char *variable(const char *name)
{
	const char *value = getenv(name);

	return value ? value : "";
}

int call_read_sandbox(struct call *call, bool needs_netns)
{
	bool lacks_netns;

	call->container_id = variable("CNI_CONTAINERID");
	call->interface = variable("CNI_IFNAME");
	call->netns_path = variable("CNI_NETNS");

	lacks_netns = needs_netns && !call->netns_path[0];
	if (!call->container_id[0] || !call->interface[0] || lacks_netns)
		return call_fail(call, CNI_BAD_VARIABLE, "required variables are missing:%s%s%s",
				 call->container_id[0] ? "" : " CNI_CONTAINERID",
				 lacks_netns ? " CNI_NETNS" : "",
				 call->interface[0] ? "" : " CNI_IFNAME");
	if (!is_identifier(call->container_id))
		return call_fail(
			call, CNI_BAD_VARIABLE,
			"CNI_CONTAINERID \"%.80s\" is invalid: use up to %d letters, digits, "
			"'_', '.' and '-'",
			call->container_id, IDENTIFIER_MAX);
	if (!is_interface_name(call->interface))
		return call_fail(
			call, CNI_BAD_VARIABLE,
			"CNI_IFNAME \"%.80s\" is invalid: use up to %d characters, without "
			"spaces, '/', ':' or '%%'",
			call->interface, IF_NAMESIZE - 1);

	host_interface_name(call->host_interface, call->container_id, call->interface);
	return 0;
}

static int read_mac(struct call *call, const char *text, enum cni_code code, const char *origin)
{
	static const uint8_t zero[MAC_SIZE];

	if (mac_parse(text, call->mac) || call->mac[0] & 1 || !memcmp(call->mac, zero, MAC_SIZE))
		return call_fail(call, code, "%s \"%.40s\" is not a unicast MAC address", origin,
				 text);
	call->has_mac = true;
	return 0;
}

/* Keys that Weft does not know are for other plugins of the chain. */
static int read_argument(struct call *call, char *pair)
{
	const char *key = strsep(&pair, "=");

	if (!pair)
		return call_fail(call, CNI_BAD_VARIABLE, "CNI_ARGS: \"%.80s\" is not KEY=VALUE",
				 key);
	if (strcmp(key, "K8S_POD_NAMESPACE") == 0)
		call->pod_namespace = pair;
	else if (strcmp(key, "K8S_POD_NAME") == 0)
		call->pod_name = pair;
	else if (strcmp(key, "K8S_POD_UID") == 0)
		call->pod_uid = pair;
	else if (strcmp(key, "MAC") == 0 && pair[0])
		return read_mac(call, pair, CNI_BAD_VARIABLE, "CNI_ARGS: MAC");
	else
		return 0;

	if (pair[0] && !is_identifier(pair))
		return call_fail(call, CNI_BAD_VARIABLE, "CNI_ARGS: %s \"%.80s\" is invalid", key,
				 pair);
	return 0;
}

int call_read_arguments(struct call *call)
{
	const char *delegate = json_string(call->config, "ipam.type", "");
	const char *mac = json_string(call->config, "runtimeConfig.mac", "");
	char *rest;

	if (delegate[0])
		return call_fail(
			call, CNI_UNSUPPORTED_FIELD,
			"unsupported field ipam.type: \"%.80s\": weftd assigns the addresses",
			delegate);

	call->pod_namespace = call->pod_name = call->pod_uid = "";
	call->arguments = strdup(variable("CNI_ARGS"));
	if (!call->arguments)
		return call_fail_memory(call);
	for (char *pair = strtok_r(call->arguments, ";", &rest); pair;
	     pair = strtok_r(NULL, ";", &rest)) {
		int code = read_argument(call, pair);

		if (code)
			return code;
	}
	return mac[0] ? read_mac(call, mac, CNI_BAD_CONFIG, "runtimeConfig.mac") : 0;
}

/* FNV-1a, over the text and its terminator. */
static uint64_t hash_text(uint64_t hash, const char *text)
{
	do
		hash = (hash ^ (unsigned char)*text) * 0x100000001b3;
	while (*text++);
	return hash;
}

void host_interface_name(char out[IF_NAMESIZE], const char *container_id, const char *interface)
{
	static const char digits[] = "0123456789abcdefghijklmnopqrstuv";
	uint64_t hash = hash_text(hash_text(0xcbf29ce484222325, container_id), interface);
	size_t length = strlen(HOST_INTERFACE_PREFIX);

	hash ^= hash >> 32;
	memcpy(out, HOST_INTERFACE_PREFIX, length + 1);
	for (; length < HOST_INTERFACE_LENGTH; hash >>= 5)
		out[length++] = digits[hash & 31];
	out[length] = '\0';
}
