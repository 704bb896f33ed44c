/* Where an API server is and how to prove who we are, from a kubeconfig or a service account. */
#pragma once

#include "lib/kube/client/client.h"

#define KUBE_FILE_MAX (16u << 20)

enum kube_secret_type {
	SECRET_CA,
	SECRET_CERTIFICATE,
	SECRET_KEY,
	SECRET_TOKEN,
	SECRET_COUNT,
};

/* Given in place, or in a file that may be replaced at any time. Both may be NULL. */
struct kube_secret {
	char *text;
	char *path;
};

/* All zeroes is an empty one. Members that were not given are NULL. */
struct kube_config {
	char *server; /* a URL with no slash at its end */
	char *namespace;
	char *server_name;
	char *proxy; /* as libcurl takes it; "" for none */
	bool insecure;
	struct kube_secret secrets[SECRET_COUNT];
	cJSON *cluster; /* the entries as they were written */
	cJSON *user;
	char *exec_command; /* with its path resolved */
};

/* The config needs clearing after a failure too. */
int kube_config_load(struct kube_config *config, const struct kube_options *options,
		     struct parse_error *error);
void kube_config_clear(struct kube_config *config);

/* A copy of the present value, or NULL if there is none. */
int kube_secret_read(const struct kube_secret *secret, char **out, struct parse_error *error);

/* Runs the user's exec plugin. `out` is its ExecCredential, which has a token or a certificate. */
int kube_exec_run(const struct kube_config *config, cJSON **out, struct parse_error *error);
