//go:build programs

package programs

import (
	"bytes"
	"crypto/aes"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"flag"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/crypto/xts"

	"github.com/verbena-rdma/verbena/internal/testenv"
)

var update = flag.Bool("update", false, "rewrite the list of rdma-core's tests that pass")

const (
	suiteDir   = "/usr/share/doc/rdma-core/tests"
	passesFile = "testdata/pyverbs-passes.txt"
	importKey  = "000102030405060708090a0b0c0d0e0f"
	// leastPasses is the promise; passesFile is the present state.
	leastPasses = 140
)

func TestPyverbs(t *testing.T) {
	if _, err := os.Stat(suiteDir); err != nil {
		testenv.Missing(t, suiteDir+" (package python3-pyverbs, with its documentation)")
	}
	// A device takes its DEKs either plain or wrapped, so the crypto tests run twice.
	passed := runSuite(t, "")
	if len(passed) < leastPasses {
		t.Errorf("%d tests pass, fewer than %d", len(passed), leastPasses)
	}
	t.Logf("%d tests pass with plain DEKs", len(passed))
	maps.Copy(passed, runSuite(t, "test_mlx5_crypto", "VERBENA_IMPORT_KEY="+importKey))

	if *update && !t.Failed() {
		if err := os.WriteFile(passesFile, []byte(strings.Join(slices.Sorted(maps.Keys(passed)), "\n")+"\n"), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	pinned, err := os.ReadFile(passesFile)
	if err != nil {
		t.Fatal(err)
	}
	for _, name := range strings.Fields(string(pinned)) {
		if !passed[name] {
			t.Errorf("%s no longer passes", name)
		}
		delete(passed, name)
	}
	for name := range passed {
		t.Logf("%s passes too; -update pins it", name) // as on a machine with huge pages
	}
}

// runSuite returns the tests that passed, and reports those that failed.
func runSuite(t *testing.T, only string, env ...string) map[string]bool {
	l := newLab(t, append(env, "MLX5_CRYPTO_TEST_INFO=keys.json")...)
	l.patience *= 5
	l.write("keys.json", keyFile(t))
	mustRun(t, "cp", "-r", suiteDir, "testdata/suite.py", l.home)
	mustRun(t, "gunzip", "-r", filepath.Join(l.home, "tests"))
	l.start("verbena run --emulate connectx -- /usr/bin/python3 -B suite.py outcomes.json " + only).succeeds("")

	var outcomes map[string]string
	text, err := os.ReadFile(filepath.Join(l.home, "outcomes.json"))
	if err == nil {
		err = json.Unmarshal(text, &outcomes)
	}
	if err != nil {
		t.Fatal(err)
	}
	passed := map[string]bool{}
	for name, outcome := range outcomes {
		if outcome == "pass" {
			passed[name] = true
		} else if !strings.HasPrefix(outcome, "skip") {
			t.Errorf("%s: %s", name, outcome)
		}
	}
	return passed
}

// keyFile gives the crypto tests their keys, wrapped by OpenSSL, and the
// ciphertext that x/crypto makes with them.
func keyFile(t *testing.T) string {
	material := make([]byte, 64)
	for i := range material {
		material[i] = byte(7*i + 1)
	}
	cipher, err := xts.NewCipher(aes.NewCipher, material[:32])
	if err != nil {
		t.Fatal(err)
	}
	text := bytes.Repeat([]byte("c"), 1024)
	cipher.Encrypt(text[:512], text[:512], 0)
	cipher.Encrypt(text[512:], text[512:], 1)

	wrap := func(plain []byte) []byte {
		cmd := exec.Command(testenv.Program(t, "openssl", "openssl"), "enc", "-id-aes128-wrap", "-K", importKey,
			"-iv", hex.EncodeToString(bytes.Repeat([]byte{0xa6}, 8)))
		cmd.Stdin = bytes.NewReader(plain)
		wrapped, err := cmd.Output()
		if err != nil {
			t.Fatal(err)
		}
		return wrapped
	}
	file, err := json.Marshal([]map[string]any{{
		"credential":                words(wrap(material[:40]), 8, binary.BigEndian.Uint64),
		"wrapped_key":               words(wrap(material[:32]), 8, binary.BigEndian.Uint64),
		"wrapped_256_bits_key":      words(wrap(material), 8, binary.BigEndian.Uint64),
		"plaintext_key":             words(material[:32], 4, binary.NativeEndian.Uint32),
		"encrypted_data_for_512_c":  words(text[:512], 8, binary.BigEndian.Uint64),
		"encrypted_data_for_1024_c": words(text, 8, binary.BigEndian.Uint64),
	}})
	if err != nil {
		t.Fatal(err)
	}
	return string(file)
}

func words[T any](b []byte, size int, read func([]byte) T) (all []T) {
	for word := range slices.Chunk(b, size) {
		all = append(all, read(word))
	}
	return all
}
