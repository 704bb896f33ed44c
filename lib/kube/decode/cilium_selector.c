#include "lib/kube/decode/cilium_selector.h"

#include <string.h>

#define NAMESPACE_LABELS_PREFIX "io.cilium.k8s.namespace.labels."
#define ACCOUNT_KEY "io.cilium.k8s.policy.serviceaccount"
#define CLUSTER_KEY "io.cilium.k8s.policy.cluster"
#define DEFAULT_CLUSTER "default"
#define NAME_LABEL "kubernetes.io/metadata.name"

/* What a key is about. */
enum key_subject {
	ABOUT_POD,
	ABOUT_NAMESPACE,
	ABOUT_ACCOUNT,
	ABOUT_CLUSTER,
	ABOUT_NO_POD, /* its source is not one of a pod's labels */
};

/* The rest of `text`, or NULL if it does not start with `prefix`. */
static const char *after(const char *text, const char *prefix)
{
	return strncmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

static const char *without_source(const char *key, const char *source)
{
	return after(key, source) ?: after(key, "any:") ?: key;
}

/* Replaces *key by the key of the Kubernetes label that it means. */
static enum key_subject translate_key(const char **key)
{
	*key = without_source(*key, "k8s:");
	if (strchr(*key, ':'))
		return ABOUT_NO_POD;
	if (strcmp(*key, CILIUM_NAMESPACE_KEY) == 0) {
		*key = NAME_LABEL;
		return ABOUT_NAMESPACE;
	}
	if (after(*key, NAMESPACE_LABELS_PREFIX)) {
		*key += strlen(NAMESPACE_LABELS_PREFIX);
		return ABOUT_NAMESPACE;
	}
	if (strcmp(*key, ACCOUNT_KEY) == 0)
		return ABOUT_ACCOUNT;
	return strcmp(*key, CLUSTER_KEY) == 0 ? ABOUT_CLUSTER : ABOUT_POD;
}

static void push_term(struct decoder *d, struct decode_list *list, struct selector_term term,
		      const char *key)
{
	term.key = decode_intern(d, key);
	term.values = decode_keep(d, term.values);
	decode_list_push(d, list, &term);
}

static struct selector terms_about(struct decoder *d, const struct selector *written,
				   enum key_subject subject)
{
	struct decode_list list = decode_list_start(d, sizeof(struct selector_term));

	for (size_t i = 0; i < written->count; i++) {
		const char *key = written->terms[i].key;

		if (translate_key(&key) == subject)
			push_term(d, &list, written->terms[i], key);
	}
	return decode_selector_end(d, &list);
}

/* `value` is that of the term's label, or NULL if there is no such label. */
static bool term_holds_for(const struct selector_term *term, const char *value)
{
	bool listed = false;

	for (unsigned int i = 0; value && i < term->value_count; i++)
		listed |= strcmp(term->values[i], value) == 0;
	if (term->op == SELECTOR_IN || term->op == SELECTOR_NOT_IN)
		return listed == (term->op == SELECTOR_IN);
	return !!value == (term->op == SELECTOR_EXISTS);
}

static void judge_cluster_term(const struct selector_term *term, struct cilium_selector *out)
{
	bool names_others = term->value_count;

	for (unsigned int i = 0; i < term->value_count; i++)
		names_others &= strcmp(term->values[i], DEFAULT_CLUSTER) != 0;
	if (names_others)
		out->names_cluster = true;
	else if (!term_holds_for(term, DEFAULT_CLUSTER))
		out->no_pod = true;
}

struct cilium_selector cilium_selector_split(struct decoder *d, struct selector written)
{
	struct cilium_selector out = { .written = written };

	out.pods.namespaces = terms_about(d, &written, ABOUT_NAMESPACE);
	out.pods.pods = terms_about(d, &written, ABOUT_POD);
	out.pods.accounts = terms_about(d, &written, ABOUT_ACCOUNT);
	out.names_namespace = out.pods.namespaces.count;
	for (size_t i = 0; i < written.count; i++) {
		const struct selector_term *term = &written.terms[i];
		const char *key = term->key;
		enum key_subject subject = translate_key(&key);

		out.has_reserved |= after(term->key, "reserved:") != NULL;
		if (subject == ABOUT_CLUSTER)
			judge_cluster_term(term, &out);
		else if (subject == ABOUT_NO_POD && !term_holds_for(term, NULL))
			out.no_pod = true;
	}
	return out;
}

struct cilium_selector decode_cilium_selector(struct decoder *d, const cJSON *value)
{
	return cilium_selector_split(d, decode_selector_of(d, value));
}

struct selector decode_cilium_labels(struct decoder *d, const cJSON *value, const char *source)
{
	struct selector written = decode_selector_of(d, value);
	struct decode_list list = decode_list_start(d, sizeof(struct selector_term));

	for (size_t i = 0; i < written.count; i++)
		push_term(d, &list, written.terms[i], without_source(written.terms[i].key, source));
	return decode_selector_end(d, &list);
}

bool cilium_selects_reserved(const struct cilium_selector *selector, const char *name)
{
	for (size_t i = 0; i < selector->written.count; i++) {
		const struct selector_term *term = &selector->written.terms[i];
		bool has_label = strcmp(without_source(term->key, "reserved:"), name) == 0;

		if (!term_holds_for(term, has_label ? "" : NULL))
			return false;
	}
	return true;
}
