#include "api-relay/identity.h"

#include <errno.h>
#include <openssl/err.h>
#include <openssl/x509v3.h>
#include <string.h>

#include "lib/base/log.h"
#include "lib/kube/watch/api_relay.h"

DEFINE_AUTO(EVP_PKEY *, EVP_PKEY_free)
DEFINE_AUTO(X509 *, X509_free)
DEFINE_AUTO(X509_EXTENSION *, X509_EXTENSION_free)
DEFINE_AUTO(BIO *, BIO_free)

/* Its dates exclude no clock, however wrong. */
static bool fill_certificate(X509 *certificate, EVP_PKEY *key)
{
	AUTO(X509_EXTENSION_free)
	X509_EXTENSION *names =
		X509V3_EXT_conf_nid(NULL, NULL, NID_subject_alt_name, "DNS:" API_RELAY_NAME);
	X509_NAME *subject = X509_get_subject_name(certificate);

	return names && X509_set_version(certificate, X509_VERSION_3) &&
	       ASN1_INTEGER_set(X509_get_serialNumber(certificate), 1) &&
	       ASN1_TIME_set_string_X509(X509_getm_notBefore(certificate), "19700101000000Z") &&
	       ASN1_TIME_set_string_X509(X509_getm_notAfter(certificate), "99991231235959Z") &&
	       X509_NAME_add_entry_by_txt(subject, "CN", MBSTRING_ASC,
					  (const unsigned char *)API_RELAY_NAME, -1, -1, 0) &&
	       X509_set_issuer_name(certificate, subject) && X509_add_ext(certificate, names, -1) &&
	       X509_set_pubkey(certificate, key) && X509_sign(certificate, key, EVP_sha256());
}

static char *to_pem(X509 *certificate)
{
	AUTO(BIO_free) BIO *memory = BIO_new(BIO_s_mem());
	char *text;
	long size;

	if (!memory || !PEM_write_bio_X509(memory, certificate))
		return NULL;
	size = BIO_get_mem_data(memory, &text);
	return strndup(text, size);
}

int identity_make(struct identity *identity)
{
	AUTO(EVP_PKEY_free) EVP_PKEY *key = EVP_EC_gen("P-256");
	AUTO(X509_free) X509 *certificate = X509_new();
	SSL_CTX *tls = identity->tls = SSL_CTX_new(TLS_server_method());

	if (!key || !certificate || !tls || !fill_certificate(certificate, key) ||
	    !SSL_CTX_use_certificate(tls, certificate) || !SSL_CTX_use_PrivateKey(tls, key) ||
	    !SSL_CTX_set_min_proto_version(tls, TLS1_3_VERSION) ||
	    !SSL_CTX_set_num_tickets(tls, 0) || !(identity->certificate = to_pem(certificate)))
		return fail(-EIO, "cannot make a TLS key: %s",
			    ERR_reason_error_string(ERR_get_error()) ?: "out of memory");
	/* Most of the tens of thousands of connections are idle. */
	SSL_CTX_set_mode(tls, SSL_MODE_RELEASE_BUFFERS);
	return 0;
}

void identity_clear(struct identity *identity)
{
	SSL_CTX_free(take(identity->tls));
	free(take(identity->certificate));
}
