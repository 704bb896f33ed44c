#include "lib/kube/session/session.h"

#include <errno.h>

int kube_session_open(struct kube_session **out, const struct kube_session_options *options,
		      struct parse_error *error)
{
	AUTO(kube_session_close) struct kube_session *session = calloc(1, sizeof(*session));
	struct watch_options watch = options->watch;
	int err;

	if (!session)
		return parse_fail(error, -ENOMEM, 0, "out of memory");
	err = kube_client_open(&session->client, watch.base, &options->client, error);
	if (err)
		return err;

	watch.client = session->client;
	if (!watch.namespace || !*watch.namespace)
		watch.namespace = kube_client_namespace(session->client);
	session->namespace = watch.namespace;
	session->requests = (struct kube_requests){ .base = watch.base,
						    .client = session->client,
						    .watches = session->watches };
	err = kube_recorder_new(&session->recorder, &session->requests, options->component,
				options->node_name);
	if (!err && options->relay_token_file && *options->relay_token_file)
		err = api_relay_new(
			&session->relay,
			&(struct api_relay_options){ .base = watch.base,
						     .client = session->client,
						     .namespace = watch.namespace,
						     .token_file = options->relay_token_file,
						     .node_name = options->node_name,
						     .store = watch.store });
	watch.relay = session->relay;
	for (enum kube_kind kind = 0; !err && kind < KUBE_KIND_COUNT; kind++)
		if (options->kinds & KUBE_BIT(kind))
			err = watch_start(&session->watches[kind], kind, &watch);
	if (err)
		return parse_fail(error, err, 0, "out of memory");
	*out = take(session);
	return 0;
}

void kube_session_close(struct kube_session *session)
{
	if (!session)
		return;
	kube_requests_clear(&session->requests);
	kube_recorder_free(session->recorder);
	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++)
		watch_stop(&session->watches[kind]);
	api_relay_free(session->relay);
	kube_client_close(session->client);
	free(session);
}
