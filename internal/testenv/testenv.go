// Package testenv holds what the project's tests share.
package testenv

import (
	"math/rand/v2"
	"net/netip"
	"os"
	"os/exec"
	"testing"
)

// Missing skips a test that lacks something from outside the project. With
// TEST_REQUIRE_TOOLS set, as in CI, it fails the test instead.
func Missing(t testing.TB, what string) {
	t.Helper()
	if os.Getenv("TEST_REQUIRE_TOOLS") != "" {
		t.Fatalf("needs %s", what)
	}
	t.Skipf("needs %s", what)
}

// Program returns the path of an outside program from the named Debian package.
func Program(t testing.TB, name, pkg string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if err != nil {
		Missing(t, name+" (package "+pkg+")")
	}
	return path
}

// Root ends a test that is not run by root.
func Root(t testing.TB, why string) {
	t.Helper()
	if os.Geteuid() != 0 {
		Missing(t, "root, "+why)
	}
}

// Loopback returns a random address in 127/8, so that tests and whole suites
// can run at once, each with a RoCE port of its own.
func Loopback() netip.Addr {
	return netip.AddrFrom4([4]byte{127, byte(1 + rand.N(254)), byte(rand.N(256)), byte(1 + rand.N(254))})
}
