/* Chooses the proxy for an API server by kubectl's rules, which are Go's and differ from curl's. */
#pragma once

/*
 * `server` is an http:// or https:// URL, and `configured` is the kubeconfig's proxy-url or NULL.
 * Returns a URL for libcurl, or "" for no proxy. The caller frees it. NULL without memory.
 */
char *kube_proxy_choose(const char *server, const char *configured);
