/* Credential plugins, such as kubelogin: client.authentication.k8s.io's ExecCredential. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/wait.h>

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

/* Runs in the child. If the plugin cannot start, the exit status is 126 or 127, as in a shell. */
static void exec_plugin(const struct kube_config *config, const cJSON *exec, bool interactive,
			int output)
{
	const cJSON *arguments = json_get(exec, "args");
	const cJSON *variables = json_get(exec, "env");
	char **argv = calloc(cJSON_GetArraySize(arguments) + 2, sizeof(*argv));
	char *info = make_exec_info(config, exec, interactive);
	int input = interactive ? STDIN_FILENO : open("/dev/null", O_RDONLY | O_CLOEXEC);
	const cJSON *item;
	size_t count = 0;

	if (!argv || !info || input < 0 || dup2(input, STDIN_FILENO) < 0 ||
	    dup2(output, STDOUT_FILENO) < 0)
		_exit(126);
	argv[count++] = config->exec_command;
	cJSON_ArrayForEach(item, arguments)
		argv[count++] = cJSON_IsString(item) ? item->valuestring : cJSON_Print(item);
	cJSON_ArrayForEach(item, variables)
		setenv(json_string(item, "name", ""), json_string(item, "value", ""), 1);
	setenv("KUBERNETES_EXEC_INFO", info, 1);
	signal(SIGPIPE, SIG_DFL);
	execvp(config->exec_command, argv);
	_exit(errno == ENOENT ? 127 : 126);
}

static int read_output(int fd, char *buffer, size_t *size)
{
	uint64_t deadline = monotonic_ms() + DEADLINE_MS;

	for (uint64_t now; (now = monotonic_ms()) < deadline;) {
		ssize_t count;

		if (poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, deadline - now) < 0)
			return -errno;
		count = read(fd, buffer + *size, OUTPUT_MAX - *size);
		if (count == 0)
			return *size < OUTPUT_MAX ? 0 : -EMSGSIZE;
		if (count < 0 && errno != EAGAIN)
			return -errno;
		*size += count > 0 ? count : 0;
	}
	return -ETIMEDOUT;
}

/* Returns its wait status, or a negative errno. */
static int run(const struct kube_config *config, const cJSON *exec, bool interactive, char *buffer,
	       size_t *size)
{
	int status = 0;
	int ends[2];
	pid_t child;
	int err;

	if (pipe(ends))
		return -errno;
	fcntl(ends[0], F_SETFD, FD_CLOEXEC);
	fcntl(ends[1], F_SETFD, FD_CLOEXEC);
	fcntl(ends[0], F_SETFL, O_NONBLOCK);
	child = fork();
	if (child == 0)
		exec_plugin(config, exec, interactive, ends[1]);
	err = child < 0 ? -errno : 0;
	close(ends[1]);
	if (!err)
		err = read_output(ends[0], buffer, size);
	close(ends[0]);
	if (child > 0 && err)
		kill(child, SIGKILL);
	if (child > 0)
		waitpid(child, &status, 0);
	return err ?: status;
}

int kube_exec_run(const struct kube_config *config, cJSON **out, struct parse_error *error)
{
	const cJSON *exec = json_get(config->user, "exec");
	const char *mode = json_string(exec, "interactiveMode", "IfAvailable");
	bool interactive = strcmp(mode, "Never") != 0 && isatty(STDIN_FILENO);
	AUTO(cJSON_Delete) cJSON *credential = NULL;
	AUTO(free) char *output = malloc(OUTPUT_MAX);
	const char *command = config->exec_command;
	size_t size = 0;
	int status;

	if (strcmp(mode, "Always") == 0 && !interactive)
		return parse_fail(error, -ENOTTY, 0, "credential plugin %s needs a terminal",
				  command);
	status = output ? run(config, exec, interactive, output, &size) : -ENOMEM;
	if (status < 0)
		return parse_fail(error, status, 0, "credential plugin %s: %s", command,
				  strerror(-status));
	if (WIFEXITED(status) && WEXITSTATUS(status) == 127)
		return parse_fail(error, -ENOENT, 0, "credential plugin %s was not found. %s",
				  command, json_string(exec, "installHint", "Install it."));
	if (status)
		return parse_fail(error, -EACCES, 0, "credential plugin %s failed with %s %d",
				  command, WIFEXITED(status) ? "status" : "signal",
				  WIFEXITED(status) ? WEXITSTATUS(status) : WTERMSIG(status));

	if (json_parse(&credential, output, size, NULL) ||
	    (!*json_string(credential, "status.token", "") &&
	     !*json_string(credential, "status.clientCertificateData", "")))
		return parse_fail(error, -EINVAL, 0,
				  "credential plugin %s printed no token or certificate", command);
	*out = take(credential);
	return 0;
}
