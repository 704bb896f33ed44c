/* Credential plugins, such as kubelogin: client.authentication.k8s.io's ExecCredential. */
#include <errno.h>
#include <string.h>

#include "lib/base/array.h"
#include "lib/base/process.h"
#include "lib/base/text.h"
#include "lib/kube/client/kubeconfig.h"

#define OUTPUT_MAX (1 << 20)
/* Long enough for a person to log in with a browser. */
#define DEADLINE_MS (15 * 60 * 1000)

static char *make_exec_info(const struct kube_config *config, const cJSON *exec, bool interactive)
{
	AUTO(cJSON_Delete) cJSON *info = cJSON_CreateObject();
	cJSON *spec = cJSON_AddObjectToObject(info, "spec");

	cJSON_AddStringToObject(info, "apiVersion", json_string(exec, "apiVersion", ""));
	cJSON_AddStringToObject(info, "kind", "ExecCredential");
	cJSON_AddBoolToObject(spec, "interactive", interactive);
	if (json_bool(exec, "provideClusterInfo", false))
		cJSON_AddItemReferenceToObject(spec, "cluster", config->cluster);
	return cJSON_PrintUnformatted(info);
}

ARRAY(words, char *);

static void auto_words_clear(struct words *words)
{
	for (size_t i = 0; i < words->count; i++)
		free(words->items[i]);
	free(words->items);
}

/* Takes the word, where NULL means that memory ran out. A NULL follows the last. */
static bool words_add(struct words *words, char *word)
{
	char **end = word ? array_reserve(&words->items, words->count, 2, sizeof(word)) : NULL;

	if (!end) {
		free(word);
		return false;
	}
	end[0] = word;
	end[1] = NULL;
	words->count++;
	return true;
}

static int run(const struct kube_config *config, const cJSON *exec, struct process *process)
{
	AUTO(free) char *info = make_exec_info(config, exec, process->interactive);
	AUTO(words_clear) struct words arguments = {};
	AUTO(words_clear) struct words variables = {};
	const cJSON *args = json_get(exec, "args"), *env = json_get(exec, "env"), *item;
	bool whole = info && process->output && words_add(&arguments, strdup(config->exec_command));

	cJSON_ArrayForEach(item, args)
		whole &= words_add(&arguments, cJSON_IsString(item) ? strdup(item->valuestring)
								    : cJSON_Print(item));
	cJSON_ArrayForEach(item, env)
		whole &= words_add(&variables, text_printf("%s=%s", json_string(item, "name", ""),
							   json_string(item, "value", "")));
	if (!whole || !words_add(&variables, text_printf("KUBERNETES_EXEC_INFO=%s", info)))
		return -ENOMEM;
	process->arguments = arguments.items;
	process->variables = variables.items;
	return process_run(process);
}

int kube_exec_run(const struct kube_config *config, cJSON **out, struct parse_error *error)
{
	const cJSON *exec = json_get(config->user, "exec");
	const char *mode = json_string(exec, "interactiveMode", "IfAvailable");
	bool interactive = strcmp(mode, "Never") != 0 && isatty(STDIN_FILENO);
	AUTO(cJSON_Delete) cJSON *credential = NULL;
	AUTO(free) char *output = malloc(OUTPUT_MAX);
	const char *command = config->exec_command;
	struct process process = { .interactive = interactive,
				   .timeout_ms = DEADLINE_MS,
				   .output = output,
				   .output_max = OUTPUT_MAX };
	int err;

	if (strcmp(mode, "Always") == 0 && !interactive)
		return parse_fail(error, -ENOTTY, 0, "credential plugin %s needs a terminal",
				  command);
	err = run(config, exec, &process);
	if (err == -ENOENT)
		return parse_fail(error, err, 0, "credential plugin %s was not found. %s", command,
				  json_string(exec, "installHint", "Install it."));
	if (err)
		return parse_fail(error, err, 0, "credential plugin %s: %s", command,
				  strerror(-err));
	if (process.signal || process.exit_status)
		return parse_fail(error, -EACCES, 0, "credential plugin %s failed with %s %d",
				  command, process.signal ? "signal" : "status",
				  process.signal ?: process.exit_status);

	if (json_parse(&credential, output, process.output_size, NULL) ||
	    (!*json_string(credential, "status.token", "") &&
	     !*json_string(credential, "status.clientCertificateData", "")))
		return parse_fail(error, -EINVAL, 0,
				  "credential plugin %s printed no token or certificate", command);
	*out = take(credential);
	return 0;
}
