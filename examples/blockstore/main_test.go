//go:build linux

package main

import (
	"bufio"
	"bytes"
	"context"
	"crypto/aes"
	"encoding/binary"
	"hash/crc32"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/crypto/xts"

	"github.com/verbena-rdma/verbena/internal/testenv"
)

// The test binary is also the program.
func TestMain(m *testing.M) {
	if os.Getenv("BLOCKSTORE_MAIN") != "" {
		main()
		return
	}
	os.Exit(m.Run())
}

func ok(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A site is a running server, and the means to run its clients.
type site struct {
	*testing.T
	link, address, store, keyFile string
}

var secret = []byte("thirty-two bytes for the data...and thirty-two for the tweaks...")

func (s *site) command(host string, args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	s.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, os.Args[0], args...)
	cmd.Env = append(os.Environ(), "BLOCKSTORE_MAIN=1", "VERBENA_LINK="+s.link, "VERBENA_ADDR="+host)
	return cmd
}

func newSite(t *testing.T, link string) *site {
	dir, host := t.TempDir(), testenv.Loopback().String()
	s := &site{T: t, link: link, store: filepath.Join(dir, "store"), keyFile: filepath.Join(dir, "key")}
	ok(t, os.WriteFile(s.keyFile, secret, 0o600))
	server := s.command(host, "serve", host+":0", s.store)
	server.Stderr = os.Stderr
	out, err := server.StdoutPipe()
	ok(t, err)
	ok(t, server.Start())
	t.Cleanup(func() {
		ok(t, server.Process.Signal(os.Interrupt))
		ok(t, server.Wait())
	})
	line, err := bufio.NewReader(out).ReadString('\n')
	ok(t, err)
	s.address = strings.TrimSpace(strings.TrimPrefix(line, "listening at "))
	return s
}

// client runs a command, which must fail with the complaint if there is one.
func (s *site) client(command string, input []byte, complaint string) []byte {
	s.Helper()
	var stderr strings.Builder
	cmd := s.command(testenv.Loopback().String(), command, s.address, s.keyFile)
	cmd.Stdin, cmd.Stderr = bytes.NewReader(input), &stderr
	out, err := cmd.Output()
	if (err != nil) != (complaint != "") || !strings.Contains(stderr.String(), complaint) {
		s.Fatalf("%s: %v, %q; want the complaint %q", command, err, stderr.String(), complaint)
	}
	return out
}

func (s *site) roundTrip(file []byte) {
	s.Helper()
	s.client("put", file, "")
	if got := s.client("get", nil, ""); !bytes.Equal(got, file) {
		s.Fatalf("put %d bytes, and got %d others", len(file), len(got))
	}
}

func TestRealFile(t *testing.T) {
	file, err := os.ReadFile(os.Args[0])
	ok(t, err)
	for _, link := range []string{"shm", "udp"} {
		t.Run(link, func(t *testing.T) {
			s := newSite(t, link)
			s.roundTrip(file)

			stored, err := os.ReadFile(s.store)
			ok(t, err)
			cipher, err := xts.NewCipher(aes.NewCipher, secret)
			ok(t, err)
			var plain []byte
			for i, record := range slices.Collect(slices.Chunk(stored, recordSize)) {
				if crc32.Checksum(record[:blockSize], crc32.MakeTable(crc32.Castagnoli)) != binary.LittleEndian.Uint32(record[blockSize:]) {
					t.Fatalf("record %d has the wrong CRC", i)
				}
				plain = append(plain, record[:blockSize]...)
				cipher.Decrypt(plain[i*blockSize:], record[:blockSize], uint64(i))
			}
			if !bytes.HasPrefix(plain, []byte(magic)) || !bytes.HasPrefix(plain[blockSize:], file) {
				t.Fatal("x/crypto/xts does not decrypt the store to the file")
			}

			stored[300*recordSize+77] ^= 0x10
			ok(t, os.WriteFile(s.store, stored, 0o600))
			if got := s.client("get", nil, "block 300 is damaged"); !bytes.HasPrefix(file, got) {
				t.Error("damaged data was written out")
			}
		})
	}
}

func TestEdges(t *testing.T) {
	s := newSite(t, "shm")
	s.client("get", nil, "block 0 is not in the store")
	for _, n := range []int{batch * blockSize, 1, 0} {
		s.roundTrip(bytes.Repeat([]byte{7}, n))
	}
	ok(t, os.WriteFile(s.keyFile, bytes.ToUpper(secret), 0o600))
	s.client("get", nil, "no whole file under this key")
	ok(t, os.WriteFile(s.keyFile, secret[:33], 0o600))
	s.client("get", nil, "32 or 64 bytes")
}
