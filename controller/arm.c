/* ARM's address and credentials. No message here quotes a secret or a token. */
#include "controller/arm.h"

#include <errno.h>
#include <string.h>

#include "lib/base/backoff.h"
#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/text.h"

#define IDENTITY_URL "http://169.254.169.254/metadata/identity/oauth2/token?api-version=2018-02-01"
#define ASSERTION_FIELDS                                                                         \
	"client_assertion_type=urn%3Aietf%3Aparams%3Aoauth%3Aclient-assertion-type%3Ajwt-bearer" \
	"&client_assertion"
#define FILE_MAX (1 << 20)
#define TIMEOUT_MS 60000
#define TOKEN_TIMEOUT_MS 15000
#define RETRY_MIN_MS 1000
#define RETRY_MAX_MS 60000
#define RENEWAL_SPACING_MS 5000

const struct config_key arm_keys[] = {
	{ "azure.cloud", CONFIG_ENUM, "public", "Which of Azure's clouds the cluster is in.",
	  .choices = CONFIG_CHOICES("public", "usgovernment", "china") },
	{ "azure.resourceManager", CONFIG_STRING, .help = "ARM's URL, in place of the cloud's." },
	{ "azure.authorityHost", CONFIG_STRING,
	  .help = "Entra ID's URL, in place of $AZURE_AUTHORITY_HOST or the cloud's." },
	{ "azure.caFile", CONFIG_STRING,
	  .help = "The certificate authorities to trust for those two, in place of the system's." },
	{ "azure.tenantID", CONFIG_STRING, .help = "The tenant. Empty means $AZURE_TENANT_ID." },
	{ "azure.clientID", CONFIG_STRING,
	  .help = "The identity's client id. Empty means $AZURE_CLIENT_ID." },
	{ "azure.federatedTokenFile", CONFIG_STRING,
	  .help = "The service account token for workload identity. Empty means "
		  "$AZURE_FEDERATED_TOKEN_FILE." },
	{ "azure.clientSecretFile", CONFIG_STRING,
	  .help = "A file with a client secret. Empty means the value of $AZURE_CLIENT_SECRET." },
	{},
};

static const struct {
	const char *resource_manager;
	const char *authority;
} clouds[] = {
	{ "https://management.azure.com", "https://login.microsoftonline.com" },
	{ "https://management.usgovcloudapi.net", "https://login.microsoftonline.us" },
	{ "https://management.chinacloudapi.cn", "https://login.chinacloudapi.cn" },
};

struct arm {
	struct fetcher *fetcher;
	struct fetch_tls tls;
	char *ca;
	char *endpoint; /* these two have no slash at the end */
	char *authority;
	const char *tenant; /* these are NULL if unset */
	const char *client;
	const char *assertion_file;
	const char *secret_file;
	const char *secret;

	char *authorization; /* the header */
	uint64_t obtained_ms;
	uint64_t expires_ms;
	uint64_t renew_ms;
	unsigned int backoff_ms;
	bool token_in_flight;
	struct parse_error failure;
};

/* A key or else an environment variable, or NULL. Charts and webhooks write "" for unset. */
static const char *setting(const struct config *config, const char *key, const char *variable)
{
	const char *value = key ? config_string(config, key) : "";

	if (!*value && variable)
		value = getenv(variable) ?: "";
	return *value ? value : NULL;
}

static int set_url(char **out, const char *url)
{
	size_t length = strlen(url);

	if (strncmp(url, "https://", strlen("https://")) != 0)
		return fail(-EINVAL, "%s: expected an https:// URL", url);
	*out = strndup(url, length - (url[length - 1] == '/'));
	return *out ? 0 : fail_errno(-ENOMEM, "cannot start");
}

static bool uses_managed_identity(const struct arm *arm)
{
	return !arm->assertion_file && !arm->secret_file && !arm->secret;
}

int arm_open(struct arm **out, struct event_base *base, const struct config *config)
{
	const char *ca_file = setting(config, "azure.caFile", NULL);
	const char *endpoint = setting(config, "azure.resourceManager", NULL);
	const char *authority = setting(config, "azure.authorityHost", "AZURE_AUTHORITY_HOST");
	int cloud = config_enum(config, "azure.cloud");
	struct arm *arm = *out = calloc(1, sizeof(*arm));
	int err;

	if (!arm || fetcher_new(&arm->fetcher, base))
		return fail_errno(-ENOMEM, "cannot start");
	arm->tenant = setting(config, "azure.tenantID", "AZURE_TENANT_ID");
	arm->client = setting(config, "azure.clientID", "AZURE_CLIENT_ID");
	arm->assertion_file =
		setting(config, "azure.federatedTokenFile", "AZURE_FEDERATED_TOKEN_FILE");
	arm->secret_file = setting(config, "azure.clientSecretFile", NULL);
	arm->secret = setting(config, NULL, "AZURE_CLIENT_SECRET");
	if (!uses_managed_identity(arm) && (!arm->tenant || !arm->client))
		return fail(-EINVAL, "workload identity and client secrets need azure.tenantID and "
				     "azure.clientID");

	err = ca_file ? file_read(ca_file, FILE_MAX, &arm->ca, NULL) : 0;
	if (err)
		return fail_errno(err, "cannot read %s", ca_file);
	arm->tls.ca = arm->ca;
	err = set_url(&arm->endpoint, endpoint ?: clouds[cloud].resource_manager);
	if (err)
		return err;
	return set_url(&arm->authority, authority ?: clouds[cloud].authority);
}

void arm_close(struct arm *arm)
{
	if (!arm)
		return;
	fetcher_free(arm->fetcher);
	free(arm->ca);
	free(arm->endpoint);
	free(arm->authority);
	free(arm->authorization);
	free(arm);
}

static void token_failed(struct arm *arm, unsigned int retry_after_s)
{
	backoff_double(&arm->backoff_ms, RETRY_MIN_MS, RETRY_MAX_MS);
	arm->renew_ms = monotonic_ms() + arm->backoff_ms + retry_after_s * 1000ULL;
	log_warn("cannot get a token for ARM: %s; trying again", arm->failure.message);
}

static void on_token(void *context, const struct fetch_result *result)
{
	AUTO(cJSON_Delete) cJSON *body = NULL;
	struct arm *arm = context;
	unsigned int lifetime_s = 0;
	const char *token;

	arm->token_in_flight = false;
	json_parse(&body, result->body, result->body_size, NULL);
	token = result->status == 200 ? reply_token(body, &lifetime_s) : NULL;
	if (!token) {
		if (result->error)
			parse_fail(&arm->failure, 0, 0, "%s", result->message);
		else
			reply_fault(result->status, body, &arm->failure);
		token_failed(arm, result->retry_after_s);
		return;
	}
	free(arm->authorization);
	arm->authorization = text_printf("Authorization: Bearer %s", token);
	arm->obtained_ms = monotonic_ms();
	arm->expires_ms = arm->obtained_ms + lifetime_s * 900ULL;
	arm->renew_ms = arm->obtained_ms + lifetime_s * 500ULL;
	arm->backoff_ms = 0;
	arm->failure.message[0] = '\0';
}

/* The federated token or the client secret. Files are read each time, since they are rotated. */
static int read_secret(struct arm *arm, char **out)
{
	const char *path = arm->assertion_file ?: arm->secret_file;
	AUTO(free) char *text = NULL;
	int err = path ? file_read(path, FILE_MAX, &text, NULL) : 0;

	if (err)
		return parse_fail(&arm->failure, err, 0, "%s: %s", path, strerror(-err));
	if (text)
		text[strcspn(text, "\r\n")] = '\0';
	*out = text_url_encode(text ?: arm->secret);
	return *out ? 0 : -ENOMEM;
}

static int request_token(struct arm *arm)
{
	struct fetch_request request = { .timeout_ms = TOKEN_TIMEOUT_MS,
					 .on_done = on_token,
					 .context = arm };
	AUTO(free) char *resource = text_url_encode(arm->endpoint);
	AUTO(free) char *client = text_url_encode(arm->client ?: "");
	AUTO(free) char *tenant = text_url_encode(arm->tenant ?: "");
	const char *const metadata[] = { "Metadata: true", NULL };
	AUTO(free) char *secret = NULL;
	AUTO(free) char *form = NULL;
	AUTO(free) char *url = NULL;
	int err = resource && client && tenant ? 0 : -ENOMEM;

	if (!err && uses_managed_identity(arm)) {
		url = text_printf(IDENTITY_URL "&resource=%s%%2F%s%s", resource,
				  *client ? "&client_id=" : "", client);
		request.headers = metadata;
		request.proxy = "";
	} else if (!err && !(err = read_secret(arm, &secret))) {
		form = text_printf(
			"grant_type=client_credentials&client_id=%s&scope=%s%%2F.default&%s=%s",
			client, resource, arm->assertion_file ? ASSERTION_FIELDS : "client_secret",
			secret);
		url = form ? text_printf("%s/%s/oauth2/v2.0/token", arm->authority, tenant) : NULL;
		request.method = "POST";
		request.tls = &arm->tls;
	}
	request.url = url;
	request.body = form;
	if (!url)
		return err ?: -ENOMEM;
	return fetch_start(arm->fetcher, &request, NULL);
}

bool arm_ready(struct arm *arm)
{
	uint64_t now = monotonic_ms();

	if (!arm->token_in_flight && now >= arm->renew_ms) {
		arm->token_in_flight = request_token(arm) == 0;
		if (!arm->token_in_flight)
			token_failed(arm, 0);
	}
	return arm->authorization && now < arm->expires_ms;
}

const char *arm_token_failure(const struct arm *arm)
{
	return arm->failure.message;
}

void arm_renew_token(struct arm *arm)
{
	if (!arm->backoff_ms && arm->renew_ms > arm->obtained_ms + RENEWAL_SPACING_MS)
		arm->renew_ms = arm->obtained_ms + RENEWAL_SPACING_MS;
}

int arm_start(struct arm *arm, const char *method, const char *target, const char *etag,
	      const cJSON *body, void (*on_done)(void *, const struct fetch_result *),
	      void *context, struct fetch **out)
{
	AUTO(free) char *url = text_printf("%s%s", *target == '/' ? arm->endpoint : "", target);
	AUTO(free) char *condition = etag ? text_printf("If-Match: %s", etag) : NULL;
	AUTO(free) char *text = body ? cJSON_PrintUnformatted(body) : NULL;
	const char *headers[] = { "Content-Type: application/json", arm->authorization, condition,
				  NULL };
	struct fetch_request request = { .method = method,
					 .url = url,
					 .headers = headers,
					 .body = text,
					 .tls = &arm->tls,
					 .timeout_ms = TIMEOUT_MS,
					 .on_done = on_done,
					 .context = context };
	size_t length = strlen(arm->endpoint);

	if (!url || !arm->authorization || (etag && !condition) || (body && !text))
		return -ENOMEM;
	if (strncasecmp(url, arm->endpoint, length) != 0 || url[length] != '/')
		return -EPERM;
	return fetch_start(arm->fetcher, &request, out);
}
