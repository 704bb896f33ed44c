/* Reads kubeconfigs as kubectl merges them: the first file to define a name wins. */
#include "lib/kube/client/kubeconfig.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "lib/base/system.h"
#include "lib/base/addr.h"
#include "lib/base/file.h"
#include "lib/base/text.h"
#include "lib/config/yaml.h"
#include "lib/kube/client/proxy.h"

#define SERVICE_ACCOUNT "/var/run/secrets/kubernetes.io/serviceaccount"
#define SPACE " \t\r\n"

static bool is_set(const char *text)
{
	return text && *text;
}

/* Leaves `out` alone if there is no text. */
static int copy(char **out, const char *text)
{
	if (!is_set(text))
		return 0;
	free(*out);
	*out = strdup(text);
	return *out ? 0 : -ENOMEM;
}

static int join(char **out, const char *first, int first_length, const char *second)
{
	char *joined = text_printf("%.*s%s", first_length, first, second);

	if (!joined)
		return -ENOMEM;
	free(*out);
	*out = joined;
	return 0;
}

/* A relative path starts at the folder of the file that holds it. */
static int resolve(char **out, const char *file, const char *path)
{
	if (!is_set(path) || path_is_absolute(path))
		return copy(out, path);
	return join(out, file, path_folder_length(file), path);
}

static int decode_base64(char **out, const char *text)
{
	static const char digits[] =
		"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
	AUTO(free) char *bytes = calloc(1, strlen(text) + 1);
	unsigned int bit_count = 0;
	uint32_t bits = 0;
	size_t size = 0;

	if (!bytes)
		return -ENOMEM;
	for (; *text; text++) {
		const char *digit = strchr(digits, *text);

		if (!digit && !strchr(SPACE "=", *text))
			return -EINVAL;
		if (!digit)
			continue;
		bits = (bits & 0xff) << 6 | (digit - digits);
		bit_count += 6;
		if (bit_count >= 8) {
			bit_count -= 8;
			bytes[size++] = (char)(bits >> bit_count);
		}
	}
	*out = take(bytes);
	return 0;
}

int kube_secret_read(const struct kube_secret *secret, char **out, struct parse_error *error)
{
	int err = secret->path ? file_read(secret->path, KUBE_FILE_MAX, out, NULL)
			       : copy(out, secret->text);

	return err ? parse_fail(error, err, 0, "%s: %s", secret->path ?: "credential",
				strerror(-err))
		   : 0;
}

/* A named cluster, user or context. */
struct section {
	const cJSON *body;
	const char *file;
};

static int fail_at(const struct section *section, const char *key, const char *problem,
		   struct parse_error *error)
{
	unsigned int line = yaml_line(json_get(section->body, key) ?: section->body);

	return parse_fail(error, -EINVAL, line, "%s:%u: %s %s", section->file, line, key, problem);
}

/* A value of another type would read as absent, and absent can mean less checking. */
static int check_strings(const struct section *section, struct parse_error *error)
{
	static const char *const keys[] = { "server",
					    "certificate-authority",
					    "certificate-authority-data",
					    "tls-server-name",
					    "proxy-url",
					    "client-certificate",
					    "client-certificate-data",
					    "client-key",
					    "client-key-data",
					    "token",
					    "tokenFile",
					    "as",
					    "as-uid",
					    "cluster",
					    "user",
					    "namespace" };

	for (size_t i = 0; i < ARRAY_SIZE(keys); i++) {
		const cJSON *value = json_get(section->body, keys[i]);

		if (value && !cJSON_IsString(value))
			return fail_at(section, keys[i], "must be a string: put it in quotes",
				       error);
	}
	return 0;
}

/* `files` maps each path to its tree. Returns 0 or -EINVAL. */
static int find_section(const cJSON *files, const char *sort, const char *name, struct section *out,
			struct parse_error *error)
{
	const cJSON *entry;
	const cJSON *file;
	char list[16];

	snprintf(list, sizeof(list), "%ss", sort);
	cJSON_ArrayForEach(file, files) {
		const cJSON *entries = json_get(file, list);

		cJSON_ArrayForEach(entry, entries) {
			if (strcmp(json_string(entry, "name", ""), name) == 0) {
				*out = (struct section){ json_get(entry, sort), file->string };
				return check_strings(out, error);
			}
		}
	}
	return parse_fail(error, -EINVAL, 0, "%s: there is no %s named \"%s\"",
			  files->child->string, sort, name);
}

static int read_pem(const struct section *section, const char *key, struct kube_secret *out,
		    struct parse_error *error)
{
	char data_key[40];
	const char *data;

	snprintf(data_key, sizeof(data_key), "%s-data", key);
	data = json_string(section->body, data_key, "");
	if (!*data)
		return resolve(&out->path, section->file, json_string(section->body, key, ""));
	if (decode_base64(&out->text, data) || !strstr(out->text, "-----BEGIN "))
		return fail_at(section, data_key, "is not PEM text in base64", error);
	return 0;
}

static int keep_body(cJSON **out, const struct section *section)
{
	*out = cJSON_Duplicate(section->body, true);
	return *out || !section->body ? 0 : -ENOMEM;
}

static int read_cluster(struct kube_config *config, const struct section *cluster,
			struct parse_error *error)
{
	struct kube_secret *ca = &config->secrets[SECRET_CA];
	int err = read_pem(cluster, "certificate-authority", ca, error);

	if (err)
		return err;
	config->insecure = json_bool(cluster->body, "insecure-skip-tls-verify", false);
	if (config->insecure && (ca->text || ca->path))
		return fail_at(cluster, "insecure-skip-tls-verify",
			       "cannot go with a certificate authority", error);
	if (copy(&config->server, json_string(cluster->body, "server", "")) ||
	    copy(&config->server_name, json_string(cluster->body, "tls-server-name", "")) ||
	    copy(&config->proxy, json_string(cluster->body, "proxy-url", "")))
		return -ENOMEM;
	return keep_body(&config->cluster, cluster);
}

static int read_user(struct kube_config *config, const struct section *user, bool no_exec,
		     struct parse_error *error)
{
	const char *command = json_string(user->body, "exec.command", "");
	struct kube_secret *token = &config->secrets[SECRET_TOKEN];
	int err;

	if (json_get(user->body, "auth-provider"))
		return fail_at(user, "auth-provider",
			       "is not supported: run `kubelogin convert-kubeconfig`", error);
	if (json_get(user->body, "username"))
		return fail_at(user, "username", "is not supported: use a token", error);
	if (json_get(user->body, "exec") && no_exec)
		return fail_at(user, "exec", "cannot be used here: use a token or a certificate",
			       error);
	if (json_get(user->body, "exec") && !*command)
		return fail_at(user, "exec", "needs a command", error);

	err = read_pem(user, "client-certificate", &config->secrets[SECRET_CERTIFICATE], error);
	if (!err)
		err = read_pem(user, "client-key", &config->secrets[SECRET_KEY], error);
	if (err)
		return err;
	if (copy(&token->text, json_string(user->body, "token", "")) ||
	    resolve(&token->path, user->file, json_string(user->body, "tokenFile", "")) ||
	    resolve(&config->exec_command, path_folder_length(command) ? user->file : "", command))
		return -ENOMEM;
	return keep_body(&config->user, user);
}

static int read_context(struct kube_config *config, const cJSON *files,
			const struct kube_options *options, struct parse_error *error)
{
	const char *name = options->context;
	struct section context = {}, cluster = {}, user = {};
	const cJSON *file;
	int err;

	cJSON_ArrayForEach(file, files)
		name = is_set(name) ? name : json_string(file, "current-context", "");
	if (!is_set(name))
		return parse_fail(error, -ENOENT, 0, "%s: current-context is not set",
				  files->child->string);

	if (find_section(files, "context", name, &context, error) ||
	    find_section(files, "cluster", json_string(context.body, "cluster", ""), &cluster,
			 error))
		return -EINVAL;
	name = json_string(context.body, "user", "");
	if (*name && find_section(files, "user", name, &user, error))
		return -EINVAL;

	err = *name ? read_user(config, &user, options->no_exec, error) : 0;
	if (!err)
		err = read_cluster(config, &cluster, error);
	if (err)
		return err;
	if (!config->server && !is_set(options->server))
		return fail_at(&cluster, "server", "is missing", error);
	return copy(&config->namespace, json_string(context.body, "namespace", ""));
}

static int add_file(cJSON *files, const char *path, struct parse_error *error)
{
	AUTO(cJSON_Delete) cJSON *tree = NULL;
	AUTO(free) char *text = NULL;
	struct parse_error cause;
	size_t size;
	int err = file_read(path, KUBE_FILE_MAX, &text, &size);

	if (err)
		return parse_fail(error, err, 0, "%s: %s", path, strerror(-err));
	err = yaml_parse(&tree, text, size, &cause);
	if (err)
		return parse_fail(error, err, cause.line, "%s:%u: %s", path, cause.line,
				  cause.message);
	if (!cJSON_AddItemToObject(files, path, tree))
		return -ENOMEM;
	tree = NULL;
	return 0;
}

/* Some of the files may be missing. -ENOENT if all are, or if none chooses a context. */
static int load_files(struct kube_config *config, const char *paths,
		      const struct kube_options *options, struct parse_error *error)
{
	AUTO(cJSON_Delete) cJSON *files = cJSON_CreateObject();
	AUTO(free) char *list = strdup(paths);
	char *rest = list;

	if (!files || !list)
		return -ENOMEM;
	while (rest) {
		int err = add_file(files, strsep(&rest, PATH_LIST_SEPARATOR), error);

		if (err && err != -ENOENT)
			return err;
	}
	return files->child ? read_context(config, files, options, error) : -ENOENT;
}

static int load_service_account(struct kube_config *config, struct parse_error *error)
{
	const char *host = getenv("KUBERNETES_SERVICE_HOST") ?: "kubernetes.default.svc";
	const char *port = getenv("KUBERNETES_SERVICE_PORT") ?: "443";
	bool bare_v6 = strchr(host, ':') && *host != '[';
	char server[300];

	snprintf(server, sizeof(server), "https://%s%s%s:%s", bare_v6 ? "[" : "", host,
		 bare_v6 ? "]" : "", port);
	if (file_read(SERVICE_ACCOUNT "/namespace", KUBE_FILE_MAX, &config->namespace, NULL) == 0)
		config->namespace[strcspn(config->namespace, SPACE)] = '\0';
	if (copy(&config->server, server) ||
	    copy(&config->secrets[SECRET_TOKEN].path, SERVICE_ACCOUNT "/token"))
		return -ENOMEM;
	return copy(&config->secrets[SECRET_CA].path, SERVICE_ACCOUNT "/ca.crt");
}

static bool is_in_pod(const struct kube_options *options)
{
	bool has_server = is_set(options->server) || (is_set(getenv("KUBERNETES_SERVICE_HOST")) &&
						      is_set(getenv("KUBERNETES_SERVICE_PORT")));

	return has_server && access(SERVICE_ACCOUNT "/token", F_OK) == 0;
}

/* As in kubectl, the service account is used only if no kubeconfig chooses a cluster. */
static int load_any(struct kube_config *config, const struct kube_options *options,
		    struct parse_error *error)
{
	AUTO(free) char *in_home = system_home_file(".kube/config");
	const char *paths = getenv("KUBECONFIG");
	int err;

	if (!in_home)
		return -ENOMEM;
	if (is_set(options->kubeconfig))
		return load_files(config, options->kubeconfig, options, error);
	err = load_files(config, is_set(paths) ? paths : in_home, options, error);
	if (err != -ENOENT || is_set(options->context))
		return err;
	if (is_in_pod(options))
		return load_service_account(config, error);
	if (!is_set(paths) && access(in_home, F_OK))
		return parse_fail(error, err, 0,
				  "no kubeconfig was given, and there is no service account or %s",
				  in_home);
	return err;
}

static int choose_proxy(struct kube_config *config)
{
	AUTO(free) char *configured = take(config->proxy);

	config->proxy = kube_proxy_choose(config->server, configured);
	return config->proxy ? 0 : -ENOMEM;
}

static int normalize_server(struct kube_config *config, struct parse_error *error)
{
	const char *server = config->server;
	struct ip_addr addr;
	size_t length;
	char *url;

	if (strstr(server, "://"))
		url = text_printf("%s", server);
	else if (strchr(server, ':') && addr_parse(server, &addr) == 0)
		url = text_printf("https://[%s]", server);
	else
		url = text_printf("https://%s", server);
	if (!url)
		return -ENOMEM;
	length = strlen(url);
	while (url[length - 1] == '/' && url[length - 2] != ':')
		url[--length] = '\0';
	free(config->server);
	config->server = url;

	if ((strncmp(url, "https://", strlen("https://")) != 0 &&
	     strncmp(url, "http://", strlen("http://")) != 0) ||
	    strpbrk(url, SPACE "?#@"))
		return parse_fail(
			error, -EINVAL, 0,
			"the API server's address must be an https:// URL or HOST[:PORT]");
	return 0;
}

int kube_config_load(struct kube_config *config, const struct kube_options *options,
		     struct parse_error *error)
{
	int err = load_any(config, options, error);

	if (!err)
		err = copy(&config->server, options->server);
	if (!err)
		err = normalize_server(config, error);
	if (!err)
		err = choose_proxy(config);
	if (!err && !is_set(config->namespace))
		err = copy(&config->namespace, options->default_namespace ?: "default");
	return err == -ENOMEM ? parse_fail(error, err, 0, "out of memory") : err;
}

void kube_config_clear(struct kube_config *config)
{
	for (enum kube_secret_type type = 0; type < SECRET_COUNT; type++) {
		free(config->secrets[type].text);
		free(config->secrets[type].path);
	}
	free(config->server);
	free(config->namespace);
	free(config->server_name);
	free(config->proxy);
	free(config->exec_command);
	cJSON_Delete(config->cluster);
	cJSON_Delete(config->user);
	*config = (struct kube_config){};
}
