/* weft-cni: reads one CNI operation from the environment and standard input, and answers it. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "plugin/client.h"
#include "plugin/commands.h"
#include "weft/cni.h"

#define STATUS_TIMEOUT_MS 5000

static const char usage[] =
	"Weft's CNI plugin. A container runtime runs it with CNI_COMMAND set to ADD, DEL, CHECK,\n"
	"GC, STATUS or VERSION, and the network configuration on standard input.\n";

/* Code 51 would say that running pods are affected too, but they do not depend on the agent. */
static int cni_status(struct call *call)
{
	const struct client_request request = { .path = CNI_PATH_STATUS,
						.timeout_ms = STATUS_TIMEOUT_MS };

	return client_ask(call, &request, NULL) ? CNI_UNAVAILABLE : 0;
}

static const struct operation {
	const char *name;
	enum cni_version since;
	int (*run)(struct call *call);
} operations[] = {
	{ "ADD", CNI_0_3_0, cni_add },	     { "DEL", CNI_0_3_0, cni_del },
	{ "CHECK", CNI_0_4_0, cni_check },   { "GC", CNI_1_1_0, cni_gc },
	{ "STATUS", CNI_1_1_0, cni_status },
};

static int read_config(struct call *call)
{
	AUTO(free) char *text = malloc(CALL_INPUT_MAX + 1);
	size_t size;

	if (!text)
		return call_fail_memory(call);
	size = fread(text, 1, CALL_INPUT_MAX + 1, stdin);
	if (ferror(stdin))
		return call_fail(call, CNI_IO_FAILURE, "cannot read the network configuration: %s",
				 strerror(errno));
	if (size > CALL_INPUT_MAX)
		return call_fail(call, CNI_BAD_CONFIG,
				 "the network configuration is larger than %d MiB",
				 CALL_INPUT_MAX >> 20);
	return call_read_config(call, text, size);
}

/* Bad input is ignored, because a runtime asks before it knows what the plugin can read. */
static int report_versions(struct call *call)
{
	const char *version;

	if (!isatty(STDIN_FILENO))
		read_config(call);
	version = json_string(call->config, "cniVersion", cni_versions[call->version]);
	call->result = cJSON_CreateObject();
	if (!cJSON_AddStringToObject(call->result, "cniVersion", version) ||
	    !cJSON_AddItemToObject(call->result, "supportedVersions",
				   cJSON_CreateStringArray(cni_versions, CNI_VERSION_COUNT)))
		return call_fail_memory(call);
	return 0;
}

static int run_operation(struct call *call, const struct operation *operation)
{
	int code = read_config(call);

	if (code)
		return code;
	if (call->version < operation->since)
		return call_fail(call, CNI_INCOMPATIBLE_VERSION,
				 "%s needs CNI version %s or later, and cniVersion is %s",
				 operation->name, cni_versions[operation->since],
				 cni_versions[call->version]);
	return operation->run(call);
}

static int dispatch(struct call *call)
{
	const char *name = getenv("CNI_COMMAND");

	if (!name || !name[0])
		return call_fail(call, CNI_BAD_VARIABLE,
				 "required variables are missing: CNI_COMMAND");
	if (strcmp(name, "VERSION") == 0)
		return report_versions(call);
	for (size_t i = 0; i < ARRAY_SIZE(operations); i++) {
		if (strcmp(name, operations[i].name) == 0)
			return run_operation(call, &operations[i]);
	}
	return call_fail(call, CNI_BAD_VARIABLE,
			 "CNI_COMMAND \"%.40s\" is not ADD, DEL, CHECK, GC, STATUS or VERSION",
			 name);
}

static bool print_json(const cJSON *json)
{
	AUTO(free) char *text = cJSON_PrintUnformatted(json);

	return text && puts(text) >= 0 && fflush(stdout) == 0;
}

static void print_error(const struct call *call, int code)
{
	AUTO(cJSON_Delete) cJSON *error = cJSON_CreateObject();

	cJSON_AddStringToObject(error, "cniVersion", cni_versions[call->version]);
	cJSON_AddNumberToObject(error, "code", code);
	cJSON_AddStringToObject(error, "msg", call->error);
	print_json(error);
}

int main(int argc, char **argv)
{
	struct call call = { .version = CNI_VERSION_COUNT - 1 };
	bool ok;
	int code;

	if (argc == 2 && strcmp(argv[1], "--version") == 0)
		return puts(CNI_PLUGIN_NAME " " WEFT_VERSION) < 0;
	if (argc == 2 && strcmp(argv[1], "--help") == 0)
		return fputs(usage, stdout) < 0;

	code = dispatch(&call);
	if (code)
		print_error(&call, code);
	ok = !code && (!call.result || print_json(call.result));
	call_clear(&call);
	return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
